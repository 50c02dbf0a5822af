import json

import pytest
import torch
import torch.distributed as dist
from opentelemetry.instrumentation.pytorch.c10d import flight_recorder


def test_the_flight_recorders_real_format_is_read(lone_world):
    """Gloo writes to the same recorder, in the format that NCCL's dump has."""
    lone_world()
    for _ in range(4):
        dist.all_reduce(torch.ones(1))
    dump = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(True, False))
    if not dump.get("pg_status"):
        pytest.skip("the flight recorder is off by default in this version")
    uid = max(map(int, dump["pg_status"]))
    status = dump["pg_status"][str(uid)]
    enqueued = int(status["last_enqueued_collective"])  # Gloo counts from 0 in 2.16, else from 1
    assert enqueued in (3, 4)
    for completed, backlog in ((enqueued, 0), (enqueued - 2, 2), (-1, enqueued)):
        status["last_completed_collective"] = str(completed)
        assert flight_recorder.from_status(dump, uid) == backlog
    assert flight_recorder.from_status(dump, uid + 1) is None
    dump["entries"] = [{**dump["entries"][-1], "retired": retired} for retired in (True, False)]
    assert flight_recorder.from_entries(dump, dump["entries"][0]["process_group"][0]) == 1
