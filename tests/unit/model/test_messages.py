import builtins
import subprocess
import urllib.error
from pathlib import Path

import pytest

from torch_otel.model.records import Failure

RAN = []


class Odd(Exception):
    def __str__(self):
        return RAN.append("str") or "in its own words"

    def __getattribute__(self, name):
        return RAN.append(name) or super().__getattribute__(name)


class Value:
    def __repr__(self):
        return RAN.append("repr") or "a tensor's values"


CAUGHT = [
    (Odd("shard 3 is corrupt", "a password"), "shard 3 is corrupt"),
    (Odd("al", "password"), ""),
    (ValueError("bad", Value()), "bad"),
    (ValueError("bad", {"in": [Odd()]}), "bad"),
    (OSError(2, "No such file", Value()), "2 No such file"),
    (urllib.error.URLError(Odd()), ""),
    (OSError(2, "No such file", "a"), None),
    (RuntimeError(ValueError("file 3 is corrupt")), None),
    (RuntimeError({"error": "file 3 is corrupt"}), None),
    (subprocess.CalledProcessError(7, ["tar", Path("3.tar")]), None),
    (urllib.error.HTTPError("http://host", 403, "Forbidden", {}, None), None),
]


@pytest.mark.parametrize("case", range(len(CAUGHT)))
def test_an_exception_that_the_job_may_catch_runs_none_of_its_code(case):
    error, expected = CAUGHT[case]
    RAN.clear()
    assert Failure.of(error).message == (str(error) if expected is None else expected)
    assert RAN == []


def test_a_fatal_one_is_told_in_its_own_words():
    assert Failure.of(Odd(), fatal=True).message == "in its own words"


@pytest.mark.skipif(not hasattr(builtins, "ExceptionGroup"), reason="they came in Python 3.11")
def test_notes_and_a_groups_members_are_told():
    member = OSError("file 3 is corrupt")
    member.add_note("in shard 7")
    assert Failure.of(builtins.ExceptionGroup("loading", [member])).message.splitlines() == [
        "loading (1 sub-exception)",
        "OSError: file 3 is corrupt",
        "in shard 7",
    ]
