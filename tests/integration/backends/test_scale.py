from collections import Counter

from benchmarks import simulation
from tests.support.launching import eventually, verdicts
from tests.support.stack import Stack


def test_ranks_reach_the_backends_through_an_agent_and_a_merging_gateway(tmp_path):
    world = simulation.World(70, straggler=67, steps=12, trace_first=2)
    with Stack(tmp_path) as stack:
        stack.start_jaeger()
        stack.start_prometheus()
        sent = simulation.deliver(world, stack)
        assert eventually(lambda: len(stack.traces("simulated").spans) == sent)
        telemetry = stack.traces("simulated")
        telemetry.assert_whole()
        assert Counter(len(telemetry.children(root)) for root in telemetry.named("step")) == {
            64: 2,
            6: 2,
        }
        assert verdicts(f"http://{stack.jaeger_ui}") == [("straggler", [67], "data")]

        def values(expression):
            return [value for _, value in stack.query(expression)]

        merged = (
            'pytorch_merged_step_phase_duration_seconds_bucket{pytorch_step_phase="data",le="%s"}'
        )
        assert eventually(lambda: values(merged % "+Inf") == [70 * 12])
        assert values(merged % "0.03") == [69 * 12]
        assert values("pytorch_step_duration_seconds_count") == [12] * 70
        assert len(values("pytorch_step_duration_seconds_sum")) == 70
        assert values('pytorch_step_duration_seconds_bucket{le!="+Inf"}') == []
