from hypothesis import given
from hypothesis import strategies as st

from torch_otel.model import ranks


@given(st.sets(st.integers(0, 60)))
def test_ranks_survive_packing(numbers):
    assert sorted(ranks.unpack(ranks.pack(numbers))) == sorted(numbers)


def test_regular_groups_pack_small():
    assert (ranks.pack(range(16384)), ranks.pack(range(3, 16384, 8))) == ("0-16383", "3-16379:8")
