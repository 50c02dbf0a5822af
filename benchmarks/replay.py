"""How long a large step takes to replay and to price: python -m benchmarks.replay"""

import gc
import time

from tests.support import pipelines
from torch_otel.report.facts.replay import gains

STAGES, REPLICAS, MICROBATCHES, SLOW = 8, 128, 89, 300


def main():
    shape = STAGES, REPLICAS, MICROBATCHES, lambda rank: 0.015 if rank == SLOW else 0.01
    made = pipelines.outlines(*shape).values()
    operations = sum(len(each.phases) + len(each.calls) for each in made)
    analysis = pipelines.job(*shape, steps=2).analysis()
    gc.disable()  # as the report does
    began = time.perf_counter()
    replay = analysis.replay
    lost = 1 - replay.ideal / replay.replayed
    replayed = time.perf_counter()
    worst = gains.summarize(replay)["ranks"][0]
    print(
        f"{STAGES * REPLICAS:,} ranks and {operations:,} operations: unpacked and replayed in "
        f"{replayed - began:.1f} s, within {abs(replay.error):.2%}, with {lost:.0%} lost. Pricing every "
        f"rank, stage, phase and group took {time.perf_counter() - replayed:.1f} s more: {worst}."
    )


if __name__ == "__main__":
    main()
