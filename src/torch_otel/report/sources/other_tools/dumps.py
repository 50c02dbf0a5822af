"""One rank's Flight Recorder dump, as a pickle or as JSON, in any version that torch has written."""

from __future__ import annotations

import io
import json
import math
import pickle
import pickletools
import re
from typing import Annotated, Any, BinaryIO, NamedTuple, NoReturn

import msgspec

from torch_otel.model.ranks import MOST_RANKS

_MOST_BYTES = 256 * 2**20
_TRANSFER = re.compile(r"(send|recv)(?: \d+(?:->|<-)(\d{1,7}))?")
_SAME_ON_ALL = ("all_reduce", "broadcast", "reduce", "all_gather_base", "reduce_scatter_base")
"""Every member gives these an input of one size."""
_BYTES = {"Float": 4, "Int": 4, "Double": 8, "Long": 8, "Half": 2, "BFloat16": 2, "Short": 2}
_Whole = Annotated[int, msgspec.Meta(ge=-1, le=2**63 - 1)]


class _Entry(msgspec.Struct):
    profiling_name: str
    process_group: list[str] = []
    pg_id: int = 0
    collective_seq_id: _Whole | None = None
    seq_id: _Whole = 0
    """Before version 2, it counted collectives and transfers alike."""
    p2p_seq_id: _Whole = 0
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    input_sizes: Any = None
    input_dtypes: Any = None
    time_created_ns: _Whole = 0
    timeout_ms: _Whole = 0
    frames: Any = None


class _Group(msgspec.Struct):
    ranks: str | list[int] = ""


class _Status(msgspec.Struct):
    last_completed_collective: int = -1


class _File(msgspec.Struct):
    entries: list[_Entry] = []
    pg_config: dict[str, _Group] = {}
    pg_status: dict[str, _Status] = {}


class Call(NamedTuple):
    """A transfer's peer is its place in the group."""

    operation: str
    group: str
    sequence: int
    peer: int | None = None
    is_transfer: bool = False
    is_started: bool = False
    size: int | None = None
    dtype: str | None = None


class Dump(NamedTuple):
    """Calls are in the order that they were issued."""

    members: dict[str, list[int]]
    latest: dict[tuple[str, int], Call]
    """The last few collectives of each group."""
    finished: dict[str, int]
    """By group, the last collective that is."""
    unfinished: list[Call]
    on_device: bool
    stack: list[tuple[str, int, str]]
    """Of its first unfinished call. The innermost frame is last."""
    time: int
    may_have_timed_out: bool
    """Whether it was written long enough after its last call for that."""


class _PlainData(pickle.Unpickler):
    """It can run no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError("it is a pickle of objects, and a dump is plain data")


def _unpickled(raw: bytes) -> Any:
    """It is walked first, since a damaged length or index could have the unpickler take gigabytes."""
    try:
        for opcode, argument, _ in pickletools.genops(raw):
            index = int(argument or 0) if opcode.name.endswith("PUT") else 0
            if index > len(raw) or opcode.name.startswith("EXT"):
                raise ValueError
    except ValueError:
        raise pickle.UnpicklingError from None
    return _PlainData(io.BytesIO(raw)).load()


def read(file: BinaryIO, written_at: float) -> Dump:
    """Raises one of `errors.MALFORMED`."""
    if len(raw := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
        raise ValueError(f"a dump may have {_MOST_BYTES >> 20} MiB")
    try:
        plain = _unpickled(raw) if raw[:1] == b"\x80" else json.loads(raw)
    except (pickle.UnpicklingError, json.JSONDecodeError, EOFError):
        raise ValueError("it is cut short or damaged") from None
    plain = {"entries": plain} if type(plain) is list else plain  # as torch 2.2 wrote it
    if type(plain) is not dict or not plain.keys() & {"entries", "pg_config"}:
        raise ValueError("it is no dump of Flight Recorder's")
    return _dump(msgspec.convert(plain, _File, strict=False), written_at)


def _dump(file: _File, written_at: float) -> Dump:
    calls = [(_call(entry), entry) for entry in file.entries]
    finished: dict[str, int] = {}
    unfinished: list[tuple[Call, _Entry]] = []
    ended_batches: set[str] = set()
    for call, entry in reversed(calls):
        # Gloo has no events to ask, and only retires a call. A batch's transfers end with the batch.
        is_over = entry.state == "completed" or (entry.retired and not _is_on_device(entry))
        if call.is_transfer and call.operation == "coalesced":
            ended_batches |= {call.group} if is_over else set()
        elif call.is_transfer:
            if not (is_over or (entry.retired and call.group in ended_batches)):
                unfinished.append((call, entry))
        elif is_over or call.group in finished:
            finished.setdefault(call.group, call.sequence)
        else:
            unfinished.append((call, entry))
    unfinished.reverse()
    return Dump(
        {name: _members(group.ranks) for name, group in file.pg_config.items()},
        _latest([call for call, _ in calls]),
        finished,
        [*_overwritten(file, calls), *(call for call, _ in unfinished)],
        any(map(_is_on_device, file.entries)),
        _stack(unfinished[0][1].frames) if unfinished else [],
        max((entry.time_created_ns for entry in file.entries), default=0),
        any(written_at > e.time_created_ns / 1e9 + e.timeout_ms / 2e3 for e in file.entries[-1:]),
    )


def _is_on_device(entry: _Entry) -> bool:
    return not entry.profiling_name.startswith("gloo")


def _call(entry: _Entry) -> Call:
    name = entry.profiling_name[:100].rpartition(":")[2].lstrip("_")
    group = entry.process_group[0] if entry.process_group else str(entry.pg_id)
    is_started = entry.state == "started"
    if (transfer := _TRANSFER.fullmatch(name)) or entry.is_p2p:
        peer = int(transfer[2]) if transfer and transfer[2] else None
        sequence = entry.p2p_seq_id or entry.seq_id
        return Call(transfer[1] if transfer else name, group, sequence, peer, True, is_started)
    size = dtype = None
    if name in _SAME_ON_ALL and entry.input_sizes and entry.input_dtypes:
        dtype = msgspec.convert(entry.input_dtypes[0], str)
        shape = msgspec.convert(entry.input_sizes[0][:16], list[_Whole])
        size = math.prod(shape) * _BYTES.get(dtype, 1)
    sequence = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
    name = "barrier" if name.endswith("barrier") else name.removesuffix("_base")
    return Call(name, group, sequence, None, False, is_started, size, dtype)


def _latest(calls: list[Call]) -> dict[tuple[str, int], Call]:
    """Transfers move some versions' count of collectives, so a group with any can't be compared."""
    with_transfers = {call.group for call in calls if call.is_transfer}
    last = {call.group: call.sequence for call in calls}
    return {
        (call.group, call.sequence): call
        for call in calls
        if call.group not in with_transfers and call.sequence > last[call.group] - 256
    }


def _overwritten(file: _File, calls: list[tuple[Call, _Entry]]) -> list[Call]:
    """A host that runs far ahead wraps its ring, and the call that its GPU is at is no longer in it."""
    first = {call.group: (call, entry) for call, entry in reversed(calls)}
    with_transfers = {call.group for call, _ in calls if call.is_transfer}
    return [
        Call("collective", group, status.last_completed_collective + 1)
        for group, (call, entry) in first.items()
        if group not in with_transfers and _is_on_device(entry) and entry.state != "completed"
        if (status := file.pg_status.get(str(entry.pg_id)))
        and 0 < status.last_completed_collective < call.sequence - 1
    ]


def _members(listed: str | list[int]) -> list[int]:
    members = msgspec.convert(
        json.loads(listed or "[]") if isinstance(listed, str) else listed, list[int]
    )
    if not all(0 <= each < MOST_RANKS for each in members):
        raise ValueError("a group has an impossible rank")
    return members


class _Frame(msgspec.Struct):
    filename: str
    line: int
    name: str


def _stack(frames: Any) -> list[tuple[str, int, str]]:
    found = msgspec.convert((frames or [])[:256], list[_Frame])
    return [(f.filename, f.line, f.name) for f in reversed(found) if f.filename.endswith(".py")]
