"""Stalls in this process, on a clock that the test moves."""

import pytest
import torch

import torch_otel
from tests.support.launching import eventually


def stalls_after(recording, seconds):
    recording.flush()  # so that all the work so far is known
    recording.spend(seconds)
    return recording.flush().named("stall")


def test_a_stall_repeats_with_back_off_in_the_trace_of_a_step_that_was_not_sampled(record):
    recording = record(stall_timeout=60, trace_first=0, trace_every=0)
    with torch_otel.step():
        counts = [len(stalls_after(recording, seconds)) for seconds in (59, 2, 59, 3, 110, 14)]
    assert counts == [0, 1, 1, 2, 2, 3]
    telemetry = recording.finish()
    telemetry.assert_whole()
    stalls = sorted(telemetry.named("stall"), key=lambda span: span.end)
    assert [stall.seconds for stall in stalls] == pytest.approx([61, 123, 247], abs=0.01)
    first = stalls[0]
    assert {lane.trace for lane in telemetry.steps()} == {first.trace}
    assert (first["step.number"], first["world_size"], first.get("stall.reason")) == (0, 1, None)
    assert "test_stalls.py" in first["code.stacktrace"]


def test_our_thread_notices_it_with_no_help(record):
    recording = record(stall_timeout=0.2)
    with torch_otel.step():
        recording.spend(1)
        assert eventually(lambda: recording.exported().named("stall"))


def test_a_compile_explains_a_stall(record):
    recording = record()

    def backend(graph, inputs):
        with torch_otel.step():
            pass
        stalls_after(recording, 61)
        return graph

    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert recording.finish().one("stall")["stall.reason"] == "compilation"


def test_a_checkpoint_and_a_wait_counter_explain_a_stall(record, tmp_path):
    class Slow:
        def __reduce__(self):
            stalls_after(recording, 61)
            return int, ()

    recording = record()
    torch.save(Slow(), tmp_path / "model")
    assert recording.finish().one("stall")["stall.reason"] == "checkpoint"
    recording = record()
    with torch_otel.wait_counter("upload"):
        assert stalls_after(recording, 61)[0]["stall.reason"] == "upload"


def test_no_stall_when_off_or_after_leaving_the_world(record, lone_world):
    recording = record(stall_timeout=0)
    lone_world()
    assert stalls_after(recording, 3600) == []
    recording.finish()
    recording = record()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    assert stalls_after(recording, 3600) == []


def test_spans_export_while_a_script_with_no_optimizer_runs(record, lone_world):
    recording = record()
    lone_world()

    def exported_roots():
        torch.distributed.barrier()
        recording.spend(20)
        telemetry = recording.exported()
        return {root.name for root in telemetry.spans if not root.parent} == {"setup", "interval"}

    assert eventually(exported_roots)


def test_a_flush_exports_every_finished_step(record):
    recording = record(trace_first=0, trace_every=0)
    for _ in range(5):
        with torch_otel.step():
            recording.spend(0.01)
    assert recording.flush().column("step") == list(range(5))
