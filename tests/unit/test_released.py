"""The API, settings, commands and JSON keys that released docs show are still there."""

import dataclasses
import importlib.metadata
import inspect
import json
import re

from opentelemetry.instrumentation import pytorch

import torch_otel
from tests.support.documented import documented, keys
from tests.support.launching import in_process, report
from tests.support.recorded import FIXTURES

STORED = FIXTURES / "format-1"


def offered():
    found = {f"export {name}" for name in dir(torch_otel)} | {
        f"export {name}"
        for name in ("load_report", "InputError", "Report")
        if hasattr(torch_otel, name)
    }
    found |= {f"instrumentors {name}" for name in dir(pytorch)}
    for kind in (pytorch.Probe, pytorch.Call, torch_otel.Report):
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        found |= {
            f"member {kind.__name__}.{n}" for n in (*dir(kind), *(each.name for each in fields))
        }
    for function in (torch_otel.instrument, torch_otel.load_report):
        found |= {
            f"keyword {function.__name__} {n}" for n in inspect.signature(function).parameters
        }
    package = importlib.metadata.distribution("opentelemetry-instrumentation-pytorch")
    for entry in package.entry_points:
        found |= {f"variable {name}" for name in dir(entry.load())}
        found.add(f"entry point {entry.group} {entry.name}")
    for name in ("run", "demo", "report", "compare", "watch"):
        flags = re.findall(r"--[a-z-]+", in_process(name, "--help").stdout)
        found |= {f"flag {name} {flag}" for flag in flags}
    compared = in_process("compare", "--json", STORED / "healthy", STORED / "straggler")
    found |= keys(json.loads(compared.stdout), "compare")
    return found.union(*(keys(report(folder), "report") for folder in STORED.iterdir()))


def test_every_documented_name_is_there():
    promised = documented("") - documented("span", "metric")
    assert len(promised) > 200
    assert sorted(promised - offered()) == []
