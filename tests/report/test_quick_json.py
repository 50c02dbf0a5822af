import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torch_otel.report import otlp, quick_json

MARKS = ['"attributes":[{"key":', '}},{"key":', "}}]", "-Infinity", "\\", '"', "}", "a"]
texts = st.lists(st.sampled_from(MARKS), max_size=3).map("".join)
values = st.recursive(
    st.one_of(
        st.just({}),
        st.fixed_dictionaries({"stringValue": texts}),
        st.fixed_dictionaries({"intValue": st.integers().map(str)}),
        st.fixed_dictionaries({"doubleValue": st.floats()}),
    ),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda v: {"arrayValue": {"values": v}})
        | inner.map(lambda v: {"kvlistValue": {"values": [{"key": "k", "value": v}]}})
    ),
    max_leaves=4,
)
pairs = st.lists(st.tuples(texts, values).map(lambda p: {"key": p[0], "value": p[1]}), max_size=4)
holders = st.lists(st.fixed_dictionaries({"name": texts, "attributes": pairs}), max_size=3)


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": "), (" ,", " :")])
@given(holders)
def test_it_reads_what_the_plain_parser_reads(separators, spans):
    read = quick_json.loads(json.dumps(spans, separators=separators))
    assert [(s["name"], otlp.attributes(s)) for s in read] == [
        (s["name"], otlp.attributes(s)) for s in spans
    ]


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_ordinary_lines_take_the_quick_way(separators):
    span = {"attributes": [{"key": key, "value": {"intValue": "1"}} for key in "ab"]}
    assert quick_json.loads(json.dumps(span, separators=separators)) == {
        "attributes": {"a": 1, "b": 1}
    }
