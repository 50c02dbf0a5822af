import json

from hypothesis import given
from hypothesis import strategies as st

from torch_otel.model import names
from torch_otel.report.collected import otlp
from torch_otel.report.sources import export_lines

OURS = [
    {"key": names.RUN_ID, "value": {"stringValue": "run"}},
    {"key": names.RANK, "value": {"intValue": "0"}},
]
texts = st.text('a"\\{}[],é😀', max_size=4)
integers = st.integers(0, 2**63 - 1) | st.integers(0, 2**63 - 1).map(str)
values = st.recursive(
    st.just({})
    | st.fixed_dictionaries({"stringValue": texts})
    | st.fixed_dictionaries({"intValue": integers})
    | st.fixed_dictionaries({"boolValue": st.booleans()})
    | st.fixed_dictionaries(
        {"doubleValue": st.floats(allow_nan=False, allow_infinity=False) | st.just("NaN")}
    ),
    lambda inner: st.lists(inner, max_size=2).map(lambda each: {"arrayValue": {"values": each}}),
    max_leaves=3,
)
pairs = st.lists(st.fixed_dictionaries({"key": texts}, optional={"value": values}), max_size=3)
spans = st.fixed_dictionaries(
    {
        **dict.fromkeys(("name", "traceId", "spanId"), texts),
        **dict.fromkeys(("startTimeUnixNano", "endTimeUnixNano"), integers),
        "attributes": pairs.map(OURS.__add__) | pairs,
    },
    optional={
        "parentSpanId": texts,
        "events": st.lists(st.fixed_dictionaries({"attributes": pairs}), max_size=1),
        "status": st.fixed_dictionaries(
            {}, optional={"code": st.sampled_from([1, *otlp.ERROR_CODES]), "message": texts}
        ),
    },
)


@given(st.lists(spans, max_size=3), st.booleans())
def test_a_plain_request_is_decoded_as_the_general_reader_would(spans, ascii_only):
    request = {"resourceSpans": [{"resource": {}, "scopeSpans": [{"spans": spans}]}]}
    line = json.dumps(request, ensure_ascii=ascii_only) + "\n"
    assert export_lines.decode(line) == list(otlp.spans(request))
