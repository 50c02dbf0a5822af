"""Builds small files in the shapes that Flight Recorder and torch.profiler write."""

import json
import pickle


def entry(name, sequence, group="0", state="scheduled", size=8, **more):
    is_transfer = name.startswith(("send", "recv"))
    return {
        "process_group": (group, "undefined"),
        "pg_id": int(group),
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": 0 if is_transfer else sequence,
        "p2p_seq_id": sequence * is_transfer,
        "is_p2p": is_transfer,
        "state": state,
        "retired": state == "completed",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "time_created_ns": 1_700_000_000 * 10**9,
        **more,
    }


def done(first, last, group="0"):
    return [entry("all_reduce", n, group, "completed") for n in range(first, last + 1)]


def dump(entries, groups, **more):
    config = {name: {"name": name, "ranks": str(list(ranks))} for name, ranks in groups.items()}
    return {"version": "2.9", "pg_config": config, "entries": entries, **more}


def write_dumps(folder, by_rank, groups, form=pickle.dumps):
    for rank, entries in by_rank.items():
        whole = dump(entries, groups) if isinstance(entries, list) else entries
        (folder / f"nccl_trace_rank_{rank}").write_bytes(form(whole))
    return folder


def trace(rank=0, world_size=1, steps=6, data=1000, forward=20_000, waiting=0, old=False, first=5):
    """Each step loads, and then runs a kernel for each phase and one for an all-reduce. In microseconds."""
    events, now = [], 1e15

    def add(category, older, name, start, length, thread=1, **args):
        fields = {"cat": older if old else category, "name": name, "ts": start, "dur": length}
        events.append(
            {"ph": "X", "pid": 1, "tid": str(thread) if old else thread, "args": args, **fields}
        )

    def launch(operator, kernel, start, length, thread=1):
        add("cpu_op", "Operator", operator, start, 50, thread)
        add(
            "cuda_runtime",
            "Runtime",
            "cudaLaunchKernel",
            start + 10,
            10,
            thread,
            correlation=len(events),
        )
        add("kernel", "Kernel", kernel, start + 20, length - 20, 7, correlation=len(events) - 1)
        return start + length

    for step in range(steps):
        began = now
        add("user_annotation", "Operator", "enumerate(DataLoader)#_Iter.__next__", now, data)
        now = launch("aten::mm", "void gemm<float>(int)", now + data, forward)
        add(
            "cpu_op", "Operator", "autograd::engine::evaluate_function: MmBackward0", now - 1, 99, 2
        )
        now = launch("aten::mul", "void scale<2>(float)", now, 30_000, thread=2)
        now = launch("record_param_comms", "ncclDevKernel_AllReduce", now, 1000 + waiting, thread=2)
        add("user_annotation", "Operator", "Optimizer.step#SGD.step", now - 1, 99)
        now = launch("aten::add_", "void scale<4>(half)", now, 2000)
        add("user_annotation", "Operator", f"ProfilerStep#{step + first}", began, now - began)
    world = {} if old else {"distributedInfo": {"rank": rank, "world_size": world_size}}
    return json.dumps({"schemaVersion": 1, **world, "traceEvents": events}).encode()
