"""How often the report names a whole job's waste: python -m benchmarks.bottlenecks [SEED [CASE...]]

The true gain is measured by running each case again without its waste. TraceML runs the same jobs.
"""

import json
import sys
import tempfile

from tests.support import gpu
from tests.support.launching import JOBS, SCRIPTS, Job, free_port, report

PUBLISHED_SEED = 101
"""The rules were written with seed 1."""
TRAINERS, TRAINER_STEPS = ("hugging_face", "lightning"), 100
CAUSES = {
    "slow_dataset": {"input"},
    "slow_torchdata": {"input"},
    "slow_prefetcher": {"input"},
    "restarted_workers": {"worker_start"},
    "slow_disk": {"checkpoint"},
    "evaluation_on_rank_0": {"evaluation"},
    "evaluation_by_loader": {"evaluation"},
    "full_collections": {"gc"},
    "changing_shapes": {"compilation"},
    "large_gradients": {"communication"},
    "no_sync_left_out": {"redundant_sync"},
    "uneven_lengths": {"imbalance"},
    "too_many_threads": {"oversubscription"},
    "slower_later": {"slowdown"},
    "leak": {"memory_growth"},
    "slow_logging": {"other"},
    "many_kernels": {"host_bound"},
    **{trainer: {"evaluation", "checkpoint"} for trainer in TRAINERS},
}


def ours(case, seed):
    """The wall time by the job's stopwatch, and the share of each cause that the report lists."""
    name = case.partition(":")[0]
    with tempfile.TemporaryDirectory() as folder, Job(folder) as job:
        if name == "many_kernels":
            job.ranks("host_bound_job.py", case, ranks=1, launcher=False, **gpu.variables())
        elif name in TRAINERS:
            job.launch("trainer_waste_job.py", case, TRAINER_STEPS)
        else:
            job.ranks("waste_job.py", "--seed", seed, case, launcher=False)
        summary = report(job.wait().out)
        listed = {each["cause"]: each["share"] for each in summary["bottlenecks"]}
        listed |= {each["kind"]: each.get("share") for each in summary["findings"]}
        listed |= {each["cause"]: None for each in summary["correctness"]}
        stopwatch, budget = job.results(case)[0], summary["budget"]
        wall = stopwatch.pop("wall")
        errors = [
            budget["parts"][part] / budget["wall"] - s / wall for part, s in stopwatch.items()
        ]
        print(
            case,
            "budget less stopwatch:",
            dict(zip(stopwatch, errors, strict=True)),
            file=sys.stderr,
        )
        return wall, listed


def tracemls(case, seed):
    name = case.partition(":")[0]
    if name == "many_kernels":
        return "not run"
    script, words = "waste_job.py", ["--traceml", "--seed", seed, case]
    if name in TRAINERS:  # which it instruments by itself
        script, words = "trainer_waste_job.py", [case, TRAINER_STEPS]
    ports = ["--master-port", free_port(), "--aggregator-port", free_port()]
    with tempfile.TemporaryDirectory() as folder, Job(folder) as job:
        command = [SCRIPTS / "traceml", "run", JOBS / script, "--mode", "summary", *ports]
        job.start(*command, "--nproc-per-node", 2, "--args", *words, PYTHONPATH=JOBS).wait()
        (summary,) = job.folder.glob("logs/*/final_summary.json")
        return json.loads(summary.read_text())["primary_diagnosis"]["status"].lower()


def main():
    seed, chosen = int((sys.argv[1:] or [PUBLISHED_SEED])[0]), sys.argv[2:] or CAUSES
    print(
        "| Case | torch-otel | Its gain | Measured gain | Without the waste | TraceML | Without the waste |"
    )
    print("|---|---|---|---|---|---|---|")
    for case in chosen:
        (wall, listed), (fixed_wall, on_twin) = ours(case, seed), ours(f"{case}:fixed", seed)
        gain = sum(listed.get(cause) or 0 for cause in CAUSES[case])
        wrong = "" if CAUSES[case] <= listed.keys() else " (missed)"
        cells = [f"`{case}`", (", ".join(listed) or "nothing") + wrong, f"{gain:.0%}"]
        cells += [f"{1 - fixed_wall / wall:.0%}", ", ".join(on_twin) or "nothing"]
        cells += [tracemls(case, seed), tracemls(f"{case}:fixed", seed)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
