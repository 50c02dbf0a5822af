"""All that a released version offered is still there.

tests/fixtures/release-1.txt is what `surface` gave with commit a959de6 installed. Never regenerate
it. A release adds a file of its own, and a folder beside `format-1` if it changes the format.
"""

import importlib.metadata
import re
from pathlib import Path

from tests.support.launching import command, report

FIXTURES = Path(__file__).parent / "fixtures"


def keys(value, path):
    """Those of a JSON value, with the type of each value that is no container and not null."""
    if isinstance(value, dict):
        return {found for key in value for found in keys(value[key], f"{path}.{key}")}
    if isinstance(value, list):
        return {path}.union(*(keys(each, f"{path}[]") for each in value))
    kind = {str: "text", bool: "boolean", int: "number", float: "number"}.get(type(value))
    return {path, f"{path}: {kind}"} if kind else {path}


def surface(job):
    telemetry = job.ranks("released_job.py", launcher=False).wait().telemetry
    found = {*job.results("names")[0], *keys(report(job.out), "report")}
    for span in telemetry.spans:
        found |= keys(span.attributes, f"span {span.name}")
    for point in telemetry.points:
        found |= {f"metric {point.name} by {label}" for label in point.attributes}
    for entry in importlib.metadata.distribution(
        "opentelemetry-instrumentation-pytorch"
    ).entry_points:
        assert entry.load()
        found.add(f"entry point {entry.group} {entry.name}")
    for name in ("run", "demo", "report", "doctor"):
        flags = re.findall(r"--[a-z-]+", command(name, "--help").stdout)
        found |= {f"flag {name} {flag}" for flag in flags}
    return found


def test_a_program_for_the_first_release_runs_and_finds_every_name(job):
    released = set((FIXTURES / "release-1.txt").read_text().splitlines())
    assert len(released) > 300
    assert sorted(released - surface(job)) == []
