import json

import pytest

from tests.support.rig import Rig
from torch_otel.capture import black_box
from torch_otel.capture.system import memory
from torch_otel.process.steps.recent_work import Trail


@pytest.mark.parametrize("steps", [10, 2000])
def test_the_file_gives_the_trail_that_our_thread_has_however_often_it_wraps(tmp_path, steps):
    rig = Rig()
    rig.recorder.tape.black_box = black_box.BlackBox(tmp_path / "box")
    loader = rig.make("main").loop.new_loader_pass()
    for step in range(steps):
        if step == steps - 3:
            rig.fetch(loader)
        rig.fetch(loader).train()
    rig.fetch(loader, error=StopIteration()).turn(3)
    entries = black_box.entries((tmp_path / "box").read_bytes())
    saved, own = (
        json.loads(t.as_text()) for t in (Trail.from_black_box(entries), rig.processor.state.trail)
    )
    assert (
        saved["odd_steps"]
        == own["odd_steps"]
        == [{"step": steps - 3, "skipped": "backward", "forward": False}]
    )
    assert saved["passes"] == own["passes"] == [[0, steps + 1, True]]
    assert (tmp_path / "box").stat().st_size < 400_000


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("memory.events", "oom 3\noom_kill 2\noom_group_kill 0\n"),
        ("memory.oom_control", "oom_kill_disable 0\noom_kill 2\n"),
    ],
)
def test_out_of_memory_kills_are_read_from_either_version_of_cgroups(
    tmp_path, monkeypatch, name, text
):
    (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "cgroup_files", lambda: (tmp_path / "usage", tmp_path / "limit"))
    assert memory.oom_kills() == 2
