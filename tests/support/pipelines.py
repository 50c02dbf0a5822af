"""Made-up GPipe jobs whose times follow from the schedule's recurrence, and not from our graph."""

import json

from tests.support.building import Builder, a_row
from torch_otel.model import names, outline, ranks
from torch_otel.model.outline import Outline, Request

TRANSFER_S, REDUCE_S = 0.0005, 0.002


def outlines(stages, replicas, microbatches, forward):
    """By rank. `forward(rank)` is one microbatch's seconds, and backward takes twice as long."""
    made = {rank: Outline(0, [], [], []) for rank in range(stages * replicas)}
    now, sent = dict.fromkeys(made, 0.0), {}
    for kind, order, stride in (
        ("forward", range(stages), replicas),
        ("backward", range(stages)[::-1], -replicas),
    ):
        for rank in (stage * replicas + replica for stage in order for replica in range(replicas)):
            _, phases, calls, waits = made[rank]
            group, source, target = f"pp{rank % replicas}", rank - stride, rank + stride
            for number in range(1, microbatches + 1):
                if source in made:
                    start = now[rank]
                    now[rank] = max(start, sent[source, rank, number]) + TRANSFER_S
                    calls.append(
                        (Request("recv", group, source, "other", 4096), number, start, now[rank])
                    )
                    waits.append((start, now[rank], [len(calls) - 1]))
                seconds = forward(rank) * (2 if kind == "backward" else 1)
                phases.append((kind, now[rank], now[rank] + seconds))
                now[rank] += seconds
                if target in made:
                    sent[rank, target, number] = now[rank]
                    calls.append(
                        (Request("send", group, target, "other", 4096), number, now[rank], None)
                    )
    for rank, (_, _, calls, waits) in made.items() if replicas > 1 else ():
        stage = rank // replicas
        end = max(now[stage * replicas + each] for each in range(replicas)) + REDUCE_S
        calls.append((Request("all_reduce", f"dp{stage}", None, "other", 4096), 1, now[rank], end))
        waits.append((now[rank], end, [len(calls) - 1]))
    length = max(now.values()) + REDUCE_S * (replicas > 1)
    return {rank: each._replace(seconds=length) for rank, each in made.items()}


def step_seconds(*shape):
    return outlines(*shape)[0].seconds


def job(stages, replicas, microbatches, forward, *, steps=10, stretch=1.0):
    """A builder that holds the run. No library declares its layout.

    `stretch` makes steps longer than their outlines explain.
    """
    builder = Builder(stages * replicas)
    for step in range(steps):
        for rank, made in outlines(stages, replicas, microbatches, forward).items():
            own = {
                kind: sum(b - a for k, a, b in made.phases if k == kind)
                for kind in ("forward", "backward")
            }
            seconds = made.seconds * stretch
            waiting = seconds - sum(own.values())
            stage, replica = divmod(rank, replicas)
            members = {
                f"pp{replica}": range(replica, builder.size, replicas),
                f"dp{stage}": range(stage * replicas, (stage + 1) * replicas),
            }
            found = {
                names.WORLD_SIZE: builder.size,
                names.STEP_NUMBER: step,
                names.STEP_OUTLINE: outline.pack(made),
                names.RUN_GROUPS: [
                    json.dumps({"group": g, "ranks": ranks.pack(m)}) for g, m in members.items()
                ],
                names.RUN_DURATION: seconds * (step + 1),
                names.RUN_ITEMS + "samples": 8 * (step + 1),
                **a_row(step, {**own, "waiting": waiting}),
            }
            if replicas > 1:
                builder.call(rank, step + 1, group=f"dp{stage}", more={names.STEP_NUMBER: step})
            builder.span(names.lane(rank), rank, found, seconds=seconds)
            builder.now[rank] += seconds
    return builder
