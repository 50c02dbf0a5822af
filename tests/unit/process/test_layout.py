import json

import pytest

from torch_otel.model import names
from torch_otel.model.records import Group
from torch_otel.process.calls.groups import MOST_GROUPS, Layout


def layout_of(*groups):
    layout = Layout()
    for name, (ranks, role) in enumerate(groups):
        layout.note(Group(str(name), str(name), ranks, "gloo", role=role))
    return layout


def test_a_group_with_a_role_displaces_one_without():
    layout = layout_of(*[((0, 1), None)] * 40, ((0, 1), "tensor"))
    groups = [json.loads(text) for text in layout.attributes()[names.RUN_GROUPS]]
    assert (len(groups), groups[-1]["role"]) == (MOST_GROUPS, "tensor")


@pytest.mark.parametrize(
    ("groups", "stage", "counts"),
    [
        ([((0, 2), "data"), ((1, 2), "expert"), ((0, 2), None)], None, True),
        ([((2, 3), "tensor"), ((2, 6), "pipeline")], None, True),
        ([((2, 3), "tensor"), ((0, 2), "context")], None, False),
        ([((0, 2), "pipeline")], None, False),
        ([((0, 2), "pipeline")], 0, True),
        ([((2, 6), "pipeline")], 1, False),
        ([((1, 2), "tensor"), ((2, 6), "pipeline")], 0, False),
    ],
)
def test_whether_rank_2_counts_items_for_the_job(groups, stage, counts):
    assert layout_of(*groups).counts_for_job(2, stage) is counts
