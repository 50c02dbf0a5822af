"""Turns each rank's dump into the stall that it would have reported, for the rules on hangs."""

from __future__ import annotations

from collections import defaultdict

from torch_otel.model import names
from torch_otel.report.collected.otlp import Span
from torch_otel.report.collected.run import Run, Signature, Stall, Waiting
from torch_otel.report.sources.other_tools.dumps import Call, Dump

_MOST_AT_ONCE = 16
"""Calls that a rank issues before it waits for the first, as for DDP's buckets."""


def add(run: Run, dumps: dict[int, Dump]) -> None:
    members = _members(dumps)
    run.world_size = 1 + max(rank for each in (dumps, *members.values()) for rank in each)
    run.members.update({group: set(ranks) for group, ranks in members.items()})
    run.start = run.end = max(dump.time for dump in dumps.values())
    finished: dict[str, int] = defaultdict(int)
    started = set()
    for number, dump in dumps.items():
        for (group, sequence), call in dump.latest.items():
            signature = Signature(call.operation, call.size, call.dtype)
            run.matched[group, sequence].append((number, signature, -1.0, ""))
        for group, sequence in _finished(dump).items():
            finished[group] = max(finished[group], sequence)
        started |= {
            call[1:3] for call in dump.unfinished if call.is_started and not call.is_transfer
        }
    for number, dump in sorted(dumps.items()):
        if not dump.on_device:  # Gloo notes a call's end a moment late
            dump = _without_calls_up_to(dump, finished)
        held = _held_at(dump)
        # What is over for a peer isn't waiting for anyone, so it is this rank's GPU that has stopped.
        is_stuck = dump.on_device and any(
            call.sequence <= finished[call.group] or (call[1:3] in started and not call.is_started)
            for call in held[:1]
            if not call.is_transfer
        )
        run.ranks[number].stall = _stall(run, number, dump, held, members, is_stuck=is_stuck)
    is_waiting = any(rank.stall and rank.stall.in_flight for rank in run.ranks.values())
    if not (is_waiting or _has_laggard(dumps)):
        for rank in run.ranks.values():
            rank.stall = None


def _members(dumps: dict[int, Dump]) -> dict[str, list[int]]:
    """Where no dump lists a group's, they are those that used it, and for the default group all."""
    listed = {g: ranks for dump in dumps.values() for g, ranks in dump.members.items() if ranks}
    used: dict[str, list[int]] = defaultdict(list)
    for number, dump in sorted(dumps.items()):
        for group in {*dump.finished, *(call.group for call in dump.unfinished)}:
            used[group].append(number)
    if "0" in used:
        used["0"] = list(range(max(dumps) + 1))
    return used | listed


def _finished(dump: Dump) -> dict[str, int]:
    """A dump may hold unfinished calls alone. All before a group's first are over."""
    firsts = {
        call.group: call.sequence - 1 for call in reversed(dump.unfinished) if not call.is_transfer
    }
    return dump.finished | firsts


def _without_calls_up_to(dump: Dump, finished: dict[str, int]) -> Dump:
    over = [c for c in dump.unfinished if not c.is_transfer and c.sequence <= finished[c.group]]
    left_out = set(over)
    return dump._replace(
        finished=dump.finished | {call.group: call.sequence for call in over},
        unfinished=[call for call in dump.unfinished if call not in left_out],
    )


def _held_at(dump: Dump) -> list[Call]:
    """A stream runs in order, so it is at its first collective, or a transfer before that."""
    first = next((i for i, call in enumerate(dump.unfinished) if not call.is_transfer), None)
    if first is None or not dump.on_device:
        return dump.unfinished
    return dump.unfinished[: first + 1] + [c for c in dump.unfinished[first + 1 :] if c.is_started]


def _stall(
    run: Run,
    number: int,
    dump: Dump,
    held: list[Call],
    members: dict[str, list[int]],
    *,
    is_stuck: bool,
) -> Stall:
    def waiting(call: Call) -> Waiting:
        ranks = members[call.group]
        peer = ranks[call.peer] if call.peer is not None and call.peer < len(ranks) else None
        return Waiting(call.operation, call.group, call.sequence, peer, dump.on_device)

    stack = "".join(f'  File "{file}", line {line}, in {name}\n' for file, line, name in dump.stack)
    attributes = {names.RANK: number, names.STACK: stack}
    if dump.on_device and held:
        attributes[names.STALL_DEVICE] = "computing" if is_stuck else "waiting"
    done = _finished(dump)
    arrived = done | {c.group: c.sequence for c in held if not (c.is_transfer or is_stuck)}
    issued = done | {call.group: call.sequence for call in dump.unfinished if not call.is_transfer}
    span = Span(names.STALL, "", str(number), "", run.end, run.end, attributes, None, [])
    completed: dict[str, int | None] = dict(done) if dump.on_device else dict.fromkeys(done)
    return Stall(span, list(map(waiting, held)), issued, completed, arrived)


def _has_laggard(dumps: dict[int, Dump]) -> bool:
    """Gloo retires a call that has timed out, so then only the counts show who never made it.

    Dumps of a healthy job differ too, if they were taken at different moments.
    """
    on_host = [dump for dump in dumps.values() if not dump.on_device]
    least: dict[str, int] = {}
    for group, count in (each for dump in on_host for each in dump.finished.items()):
        least[group] = min(count, least.get(group, count))
    return any(
        dump.may_have_timed_out and 0 < count - least[group] <= _MOST_AT_ONCE
        for dump in on_host
        for group, count in dump.finished.items()
    )
