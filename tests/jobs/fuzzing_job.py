"""Gives the commands damaged copies of a run: fuzzing_job.py FOLDER FIRST_SEED LAST_SEED

Each must end with a result or a refusal, within a cap on CPU time and memory.
"""

import contextlib
import gzip
import io
import json
import pickle
import random
import resource
import signal
import sys
import traceback
from collections import Counter, defaultdict
from pathlib import Path

from torch_otel import cli

MOST_CPU_S, MOST_BYTES = 20, 2**30
NUMBERS = [0, -1, 1, 2, 7, 1000, 10**6, 2**31, 2**63 - 1, -(2**63), 10**400]
NUMBERS += [0.0, -0.5, 1e-300, 1e9, 1e308, float("nan"), float("inf")]
TEXTS = [
    "",
    " ",
    "x",
    "0-999999999",
    "0-1000000",
    "5-2",
    "{}",
    "[]",
    "null",
    "\ud800",
    "\x1b[2J",
    "9" * 5000,
]
ODD_VALUES = [*NUMBERS, *TEXTS, None, True, [], {}, [[]], [None]]


def damaged(value, draw):
    """The same JSON value, with one thing wrong somewhere inside it."""
    if isinstance(value, dict | list) and value and draw.random() < 0.95:
        key = draw.choice(list(value)) if isinstance(value, dict) else draw.randrange(len(value))
        value = value.copy()
        if draw.random() < 0.1:
            del value[key]
        else:
            value[key] = damaged(value[key], draw)
        return value
    if isinstance(value, str) and value.startswith(("{", "[")) and draw.random() < 0.9:
        with contextlib.suppress(ValueError):
            return json.dumps(damaged(json.loads(value), draw))
    if isinstance(value, str) and len(value) > 20 and draw.random() < 0.5:
        return scrambled(value.encode(errors="replace"), draw).decode(errors="replace")
    is_number = isinstance(value, int | float) or str(value).isdecimal()
    return draw.choice(NUMBERS if is_number and draw.random() < 0.8 else ODD_VALUES)


def scrambled(data, draw):
    start = draw.randrange(len(data))
    piece = data[start : start + draw.choice([1, 10, 1000])]
    inserted = draw.choice([b"", piece * 2, draw.randbytes(3), b"9" * 9, b"[" * 5000, b"\0" * 500])
    return data[:start] + inserted + data[start + len(piece) :] * (draw.random() < 0.8)


def damaged_file(lines, draw):
    requests = list(map(json.loads, lines))
    scopes = [s for each in requests for r in each["resourceSpans"] for s in r["scopeSpans"]]
    by_key = defaultdict(list)
    for pair in (p for scope in scopes for span in scope["spans"] for p in span["attributes"]):
        by_key[pair["key"]].append(pair)
    how = draw.choices(["attribute", "span", "missing", "bytes", "gzip"], [12, 3, 2, 1, 1])[0]
    if how == "attribute":  # by key, so that the rare ones get their turn
        pairs = by_key[draw.choice(sorted(by_key))]
        seed = draw.random()
        for pair in pairs if draw.random() < 0.6 else [draw.choice(pairs)]:
            pair["value"] = damaged(pair["value"], random.Random(seed))
    elif how == "span":
        spans = draw.choice(scopes)["spans"]
        for index in draw.choices(range(len(spans)), k=draw.choice([1, 20])):
            key = draw.choice([key for key in spans[index] if key != "attributes"])
            spans[index][key] = damaged(spans[index][key], draw)
    elif how == "missing":
        kept = draw.random()
        for scope in scopes:
            scope["spans"] = [span for span in scope["spans"] if draw.random() < kept]
    data = "".join(json.dumps(each) + "\n" for each in requests).encode()
    if how in ("bytes", "gzip"):
        return scrambled(gzip.compress(data, 1, mtime=0) if how == "gzip" else data, draw)
    return data


def damaged_foreign(data, draw):
    """A dump or a trace."""
    load, save = (pickle.loads, pickle.dumps) if data[0] == 0x80 else (json.loads, json.dumps)
    if draw.random() < 0.3:
        return scrambled(gzip.compress(data, mtime=0) if draw.random() < 0.2 else data, draw)
    whole = load(data)
    for _ in range(draw.choice([1, 3])):
        whole = damaged(whole, draw)
    return saved.encode() if isinstance(saved := save(whole), str) else saved


def outcome(*words):
    errors = io.StringIO()
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_S)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
        status = cli.main(words)
    signal.setitimer(signal.ITIMER_PROF, 0)
    assert status == 0 or (status == 2 and "torch-otel: " in errors.getvalue()), status
    return "refusals" if status else "results"


def out_of_time(*_):
    raise SystemExit(f"over {MOST_CPU_S} s")  # which no reader catches


folder, first, last = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
files = sorted(Path(folder).rglob("*.traces.*"))
lines = [line for path in files for line in path.read_text().splitlines()]
resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
signal.signal(signal.SIGPROF, out_of_time)
commands = [
    ["report", "damaged.jsonl", "--all", "--html", "page.html", "--perfetto", "trace.json"],
    ["report", "damaged.jsonl", "--json"],
    ["compare", folder, "damaged.jsonl", "--html", "page.html"],
    ["watch", "damaged.jsonl", "--once"],
]
outcomes = Counter()
for seed in range(first, last + 1):
    draw = random.Random(seed)
    if lines:
        Path("damaged.jsonl").write_bytes(damaged_file(lines, draw))
        words = draw.choices(commands, [4, 1, 2, 1])[0]
    else:
        Path("rank0").write_bytes(damaged_foreign(next(Path(folder).iterdir()).read_bytes(), draw))
        words = ["report", "rank0", "--all", "--html", "page.html"]
    try:
        outcomes[outcome(*words)] += 1
    except (Exception, SystemExit):
        print(f"seed {seed}, {words[0]}:", traceback.format_exc(limit=-4))
        outcomes["crashes"] += 1
print("TOLD", json.dumps([0, "outcomes", outcomes]))
