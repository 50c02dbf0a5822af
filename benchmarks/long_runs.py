"""How the folder and the report scale with a run's length and width.

python -m benchmarks.long_runs [limit] [long] [format_1] [wide]

Two ranks of each run are written by the product on an injected clock. The others are copies of the
healthy one, which reading can't tell.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import long_runs
from tests.support.blocks import rows_of
from tests.support.long_runs import jitter
from torch_otel.report.present.live import View
from torch_otel.report.result import Report
from torch_otel.report.sources.reader import Reader

# Not `ru_maxrss`, which would count this process's memory as of the fork.
WITH_PEAK_MEMORY = """
from torch_otel import cli
cli.main()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def timed_report(folder):
    start = time.perf_counter()
    words = [sys.executable, "-c", WITH_PEAK_MEMORY, "report", "--json", folder]
    *printed, peak = subprocess.check_output(words, text=True).splitlines()
    seconds, summary = time.perf_counter() - start, json.loads("".join(printed))
    found = [(each["ranks"], each["spells"]) for each in summary["findings"]]
    print(f"  {seconds:.1f} s, {int(peak) / 1000:.0f} MB. Found {found}. {summary['coverage']}")


def write(folder, size, steps, spell, **options):
    """The last rank has the spell."""
    delays = jitter(steps, 2, (1, *spell))
    long_runs.write(folder, delays, size=size, ranks=[0, size - 1], **options)
    for path in list(folder.glob("*/rank0.*")):
        text = path.read_text()
        for rank in range(1, size - 1):
            copy = text.replace('"rank":0,', f'"rank":{rank},').replace(
                '"rank 0"', f'"rank {rank}"'
            )
            copy = copy.replace(
                '.rank","value":{"intValue":"0"}', f'.rank","value":{{"intValue":"{rank}"}}'
            )
            copy = re.sub(r'("spanId":"|"parentSpanId":")....', rf"\g<1>{rank:04x}", copy)
            path.with_name(path.name.replace("rank0.", f"rank{rank}.")).write_text(copy)


def size_of(folder, pattern):
    return sum(path.stat().st_size for path in folder.glob(f"*/{pattern}"))


def limit(folder):
    write(folder, 2, 50_000, (slice(10_000, 12_000), 0.02), output_limit=1)
    print(
        f"50,000 steps at 1 MB, with a spell in steps 10000 to 11999: {size_of(folder, 'rank0.*')} B."
    )
    timed_report(folder)


def long(folder):
    for steps in (16_500, 165_000):
        write(run := folder / str(steps), 8, steps, (slice(5000, 6000), 0.02))
        print(f"8 ranks, {steps} steps, with a spell in steps 5000 to 5999:")
        print(f"  A row takes {size_of(run, 'rank0.*.steps.*') / steps:.0f} B.")
        timed_report(run)
        reader = Reader([str(run)], None, {}, 0, live=True)
        reader.read()
        for name, show in (
            ("A refresh of watch", View),
            ("The end of run", lambda loaded: Report.of(loaded).to_html()),
        ):
            start = time.perf_counter()
            reader.read()
            show(reader.loaded())
            print(f"  {name} takes {time.perf_counter() - start:.2f} s.")


def format_1(folder):
    """The same runs, with their rows put back on spans as format 1 had them."""
    for steps in (16_500, 165_000):
        if not (run := folder / str(steps)).exists():
            write(run, 8, steps, (slice(5000, 6000), 0.02))
        for latest in list(run.glob("*/*.latest.*")):
            stem = latest.name.removesuffix(".traces.latest.jsonl")
            request = json.loads(latest.read_text())
            span = request["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
            own = [pair for pair in span["attributes"] if pair["key"] != "torch_otel.format"]
            with latest.with_name(f"{stem}.traces.9999.jsonl").open("w") as file:
                lines = (
                    line for path in sorted(run.glob(f"*/{stem}.steps.*")) for line in path.open()
                )
                for number, line in enumerate(lines):
                    span["attributes"], span["traceId"] = (
                        own + _history(rows_of(line)),
                        f"{number:032x}",
                    )
                    file.write(json.dumps(request, separators=(",", ":")) + "\n")
        for path in (*run.glob("*/*.ndjson"), *run.glob("*/*.latest.*")):
            path.unlink()
        print(f"8 ranks, {steps} steps in format 1 ({size_of(run, '*') / 1e6:.0f} MB):")
        timed_report(run)


def _history(rows):
    parts = ("data", "forward", "backward", "optimizer", "gc", "other", "waiting")
    times = (*parts, "gap", "checkpoint", "evaluation", "compilation")
    columns = {name: [{"doubleValue": row.get(name, 0) / 1e6} for row in rows] for name in times}
    columns["duration"] = [{"doubleValue": sum(row.get(p, 0) for p in parts) / 1e6} for row in rows]
    columns |= {n: [{"intValue": str(row[n])} for row in rows] for n in ("step", "sequence")}
    columns["group"] = [{"stringValue": row["group"]} for row in rows]
    return [
        {"key": f"pytorch.history.{n}", "value": {"arrayValue": {"values": v}}}
        for n, v in columns.items()
    ]


def wide(folder):
    """A week of 2 s steps, of which an hour's take a fifth longer on one rank."""
    write(folder, 1024, 302_400, (slice(100_000, 101_500), 0.4), seconds=2.0, output_limit=2)
    print(
        f"1,024 ranks for a week, with a spell in steps 100000 to 101499: {size_of(folder, 'rank0.*')} B a rank."
    )
    timed_report(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part, name in ((limit, "limit"), (long, "long"), (format_1, "long"), (wide, "wide")):
            if part.__name__ in sys.argv or not sys.argv[1:]:
                part(Path(scratch, name))
