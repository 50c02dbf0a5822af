"""Runs of real jobs, kept so that tests of verdicts don't depend on the host's speed.

`tests/support/cases.py` says how each is made. `pytest --live` runs the jobs again in place of
opening the recordings, and `--record` also stores what they wrote.
"""

import io
import sys
import tarfile
from pathlib import Path

from tests.support import programs
from tests.support.launching import ROOT, Job, Outcome

FIXTURES = ROOT / "tests" / "fixtures"
EARLIEST = FIXTURES / "format-1" / "earliest"
RECORDINGS = FIXTURES / "recorded"


def opened(name, folder):
    with tarfile.open(RECORDINGS / f"{name}.tar.xz") as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return Outcome(folder)


def live(name, folder):
    from tests.support.cases import CASES

    with Job(folder) as job:
        CASES[name](job)
    return job


def store(name, job):
    """The traces, and what the job told of itself. Paths become those of no machine in particular."""
    paths = {
        job.folder: "/srv/run",
        sys.prefix: "/opt/venv",
        programs.CACHE: "/var/cache/torch-otel",
        sys.base_prefix: "/usr",
        ROOT: "/srv/torch-otel",
    }
    told = [line for line in job.output.splitlines(keepends=True) if line.startswith("TOLD ")]
    files = {Path("log"): "".join(told)}
    files |= {
        p.relative_to(job.folder): p.read_text()
        for p in job.folder.rglob("rank*.*json*")
        if ".metrics." not in p.name
    }
    RECORDINGS.mkdir(exist_ok=True)
    with tarfile.open(RECORDINGS / f"{name}.tar.xz", "w:xz") as archive:
        for path, text in sorted(files.items()):
            for real, neutral in paths.items():
                text = text.replace(f"{real}/", f"{neutral}/")
            member, data = tarfile.TarInfo(str(path)), text.encode()
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
