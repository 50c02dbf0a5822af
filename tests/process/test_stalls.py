import time

import torch

import torch_otel
from tests.support.launching import eventually


def test_a_stall_repeats_with_back_off_in_the_trace_of_a_step_that_was_not_sampled(record):
    recording = record(stall_timeout=0.6, trace_first=0, trace_every=0)
    with torch_otel.step():
        eventually(lambda: len(recording.exported().named("stall")) >= 3)
    telemetry = recording.finish()
    telemetry.assert_whole()
    first, second, third = sorted(telemetry.named("stall"), key=lambda span: span.end)[:3]
    assert second.seconds >= 1.9 * first.seconds
    assert third.seconds >= 1.9 * second.seconds
    assert {lane.trace for lane in telemetry.steps()} == {first.trace}
    assert (first["step.number"], first["world_size"], first.get("stall.reason")) == (0, 1, None)
    assert "test_stalls.py" in first["code.stacktrace"]


def stalled(recording):
    return eventually(lambda: recording.exported().named("stall"))


def test_a_compile_explains_a_stall(record):
    recording = record(stall_timeout=1)

    def backend(graph, inputs):
        with torch_otel.step():
            pass
        eventually(
            lambda: [s for s in recording.exported().named("stall") if s["step.number"] == 1]
        )
        return graph

    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert recording.finish().named("stall")[-1]["stall.reason"] == "compilation"


def test_a_checkpoint_and_a_wait_counter_explain_a_stall(record, tmp_path):
    class Slow:
        def __reduce__(self):
            stalled(recording)
            return int, ()

    recording = record(stall_timeout=0.5)
    torch.save(Slow(), tmp_path / "model")
    assert recording.finish().named("stall")[0]["stall.reason"] == "checkpoint"
    recording = record(stall_timeout=0.5)
    with torch_otel.wait_counter("upload"):
        assert stalled(recording)[0]["stall.reason"] == "upload"


def test_no_stall_when_off_or_after_leaving_the_world(record, lone_world):
    recording = record(stall_timeout=0)
    lone_world()
    time.sleep(1.2)
    assert recording.finish().named("stall") == []
    recording = record(stall_timeout=0.5)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    time.sleep(1.6)
    assert recording.finish().named("stall") == []


def test_spans_export_while_a_script_with_no_optimizer_runs(record, lone_world, monkeypatch):
    monkeypatch.setattr("torch_otel.process.traces.SETUP_S", 0.5)
    recording = record()
    lone_world()

    def exported_roots():
        torch.distributed.barrier()
        telemetry = recording.exported()
        return {root.name for root in telemetry.spans if not root.parent} == {"setup", "interval"}

    assert eventually(exported_roots)
