import pytest

from tests.support.building import SIDE_THREAD, Builder
from torch_otel.model import names


@pytest.mark.parametrize("thread", [SIDE_THREAD, {}], ids=["side", "training"])
@pytest.mark.parametrize(
    ("cause", "odd"), [("operation", "broadcast"), ("size", 8), ("dtype", "int32")]
)
def test_the_minority_is_named_with_what_differs(cause, odd, thread):
    job = (
        Builder(3)
        .call(0, 1, more=thread)
        .call(1, 1, more=thread, **{cause: odd})
        .call(2, 1, more=thread)
    )
    assert job.verdicts() == [("mismatch", [1], cause)]


@pytest.mark.parametrize(("earlier_steps", "blamed"), [(3, [0]), (0, [0, 1])])
def test_a_tie_is_decided_by_what_the_group_did_before(earlier_steps, blamed):
    job = Builder(2).train(earlier_steps).call(0, 4, size=8).call(1, 4)
    assert job.verdicts() == [("mismatch", blamed, "size")]


def test_only_a_groups_first_mismatch_is_reported():
    job = Builder(2)
    for sequence in (9, 7, 8):
        job.call(0, sequence, size=8).call(1, sequence)
    assert [finding.details for finding in job.findings()] == [{"group": "0", "sequence": 7}]


@pytest.mark.parametrize(
    ("operation", "more"),
    [("all_to_all", {}), ("barrier", {}), ("send", {}), ("all_reduce", {names.SPARSE: True})],
)
def test_sizes_that_may_differ_are_no_mismatch(operation, more):
    job = Builder(2).call(0, 1, operation, size=8, more=more).call(1, 1, operation, more=more)
    assert job.findings() == []


def test_a_mismatch_explains_the_hang_and_the_kill_that_follow():
    job = Builder(2).train(3).call(0, 4).call(1, 4, "broadcast").stall(0, {"0": 4}, ("0", 4))
    assert job.exit(1, code=-9).verdicts() == [("mismatch", [1], "operation")]
