import contextlib
import traceback
import warnings

import pytest

from torch_otel.capture import guard
from torch_otel.capture.patching import observing
from torch_otel.capture.patching.patches import Patches


@pytest.fixture(autouse=True)
def fresh_guard():
    guard.reset()
    yield
    guard.reset()


def fail(error):
    raise error


@pytest.mark.parametrize("error", [None, ValueError(), StopIteration(), KeyboardInterrupt()])
@pytest.mark.parametrize("fault", ["none", "before", "after", "yields twice"])
@pytest.mark.parametrize("subclasses", [False, True])
def test_a_hooks_clean_up_runs_whatever_raises(error, fault, subclasses):
    events = []

    def hook(call):
        events.append("in")
        try:
            assert fault != "before"
            yield
            assert fault != "after"
            if fault == "yields twice":
                yield
        finally:
            events.append("out")

    class Library:
        def work(self):
            return fail(error) if error else 7

    observe = observing.observe_subclasses if subclasses else observing.observe
    observe(Patches(), Library, "work", hook)
    for _ in range(2 * guard.FAULTS_IN_A_ROW):  # past the point where a faulty hook is switched off
        with pytest.raises(type(error)) if error else contextlib.nullcontext():
            assert Library().work() == 7
        assert events[-2:] == ["in", "out"]
    assert len(events) >= 2 * guard.FAULTS_IN_A_ROW


def test_warnings_name_the_callers_line_and_tracebacks_keep_our_source():
    def library(level):
        warnings.warn("deprecated", stacklevel=level)

    def middle(function, level):
        function(level)

    def places(function):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for level in (1, 2, 3):
                middle(function, level)
        return [(warning.filename, warning.lineno) for warning in caught]

    def observed(function):
        return observing.observed(Patches(), function, lambda call: iter([None]))

    assert places(observed(observed(library))) == places(library)
    with pytest.raises(ValueError, match="planted") as raised:
        observed(fail)(ValueError("planted"))
    assert "original(*call.args" in "".join(traceback.format_tb(raised.tb))
