"""Log handlers take their trace id from the active span."""

import pytest
import torch
from opentelemetry import context, trace


def active():
    return f"{trace.get_current_span().get_span_context().trace_id:032x}"


def train(steps, in_step):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(torch.ones(steps, 2)):
        in_step(lambda batch=batch: model(batch).sum().backward())
        optimizer.step()


def test_a_traced_step_is_active_in_the_loops_body_and_no_other_is(record):
    recording, seen = record(trace_first=3, trace_every=0), []
    train(5, lambda work: (seen.append(active()), work()))
    traced = [root.trace for root in recording.finish().named("step")]
    # Until its first backward pass, nothing shows that a lone process trains.
    assert (seen[1:], context.get_current()) == ([*traced[1:], "0" * 32, "0" * 32], {})
    assert len(set(traced)) == 3


def test_the_jobs_own_span_stays_the_active_one(record):
    recording, seen = record(), []
    with recording.tracer.start_as_current_span("epoch"):
        own = active()
        train(2, lambda work: (seen.append(active()), work()))
        assert [*seen, active()] == [own] * 3


def test_a_step_that_never_ends_is_not_left_active(record):
    recording = record()
    with pytest.raises(ZeroDivisionError):
        train(1, lambda work: (work(), 1 / 0))
    recording.finish()
    assert context.get_current() == {}
