from hypothesis import given
from hypothesis import strategies as st

from torch_otel.process.steps import intervals


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9))),
    st.integers(0, 20),
    st.integers(20, 50),
)
def test_overlap_counts_each_moment_once(pieces, start, end):
    covered = {moment for first, length in pieces for moment in range(first, first + length)}
    merged = intervals.union([(first, first + length) for first, length in pieces])
    assert intervals.overlap(merged, start, end) == len(covered & set(range(start, end)))
    whole = {*range(5, 15), *range(18, 45)}
    taken, left = (
        [moment for span in spans for moment in range(*span)]
        for spans in intervals.split([(5, 15), (18, 45)], merged)
    )
    assert (taken, left) == (sorted(whole & covered), sorted(whole - covered))
