"""How often `compare` cries wolf, and how often it misses: python -m benchmarks.comparison [WORK...]

Each round launches a job three times. Two are identical, and the third has 10% planted in one part.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.support.launching import Job, command

ROUNDS, PARTS = 20, ("data", "compute", "checkpoint", "other")


def run(folder, work, *words):
    with Job(folder) as job:
        job.ranks("compared_job.py", "--work", work, *words).wait()
        return job.out, job.results("step")[0]


def gate(baseline, candidate):
    result = command("compare", "--json", "--fail-above", 5, baseline, candidate)
    assert result.stdout, result.stderr
    return json.loads(result.stdout) | {"status": result.returncode}


def one_round(work, part):
    with tempfile.TemporaryDirectory() as folder:
        twin, twin_step = run(Path(folder, "twin"), work)
        baseline, step = run(Path(folder, "baseline"), work)
        planted, _ = run(Path(folder, "planted"), work, "--part", part, "--extra", step / 10)
        same, slower = gate(baseline, twin), gate(baseline, planted)
    print(
        work,
        f"{twin_step / step - 1:+.3f}",
        same["verdict"],
        part,
        slower["verdict"],
        file=sys.stderr,
    )
    return same, slower["status"] == 1 and slower["cause"] == part


def main():
    print(
        "| Work | False alarms at 5% | Called changed | Largest chance change "
        "| Median interval | 10% found, with its cause |"
    )
    print("|---|---|---|---|---|---|")
    for work in sys.argv[1:] or ("sleep", "matmul"):
        rounds = [one_round(work, PARTS[index % len(PARTS)]) for index in range(ROUNDS)]
        same, found = zip(*rounds, strict=True)
        width = median((each["interval"][1] - each["interval"][0]) / 2 for each in same)
        print(
            f"| {work} | {sum(each['status'] != 0 for each in same)} of {ROUNDS} "
            f"| {sum(each['regressed'] or each['improved'] for each in same)} of {ROUNDS} "
            f"| {max(abs(each['change']) for each in same):.1%} | ±{width:.1%} | {sum(found)} of {ROUNDS} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
