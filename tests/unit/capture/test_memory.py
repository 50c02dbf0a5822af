from torch_otel.capture.system import memory


def test_the_containers_limit_is_that_of_the_nearest_cgroup_that_has_one(tmp_path):
    (tmp_path / "job" / "task").mkdir(parents=True)
    (tmp_path / "job" / "task" / "memory.max").write_text("max\n")
    (tmp_path / "job" / "memory.max").write_text("1000\n")
    (tmp_path / "membership").write_text("0::/job/task\n")
    assert (
        memory.cgroup_files(tmp_path, tmp_path / "membership")[1] == tmp_path / "job" / "memory.max"
    )
