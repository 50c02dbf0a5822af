"""The jobs behind the recordings in tests/fixtures/recorded. Each function leaves its job's run in `job.out`."""

import functools
import importlib.util
import shutil
import signal
import sys
import time

import pytest

from tests.support import gpu
from tests.support.launching import (
    JOBS,
    TO_FILES,
    TORCH_OTEL,
    eventually,
    free_port,
    torchrun,
)

CASES = {}
STALL = {"stall_timeout": 1.5}
NO_FLIGHT_RECORDER = {"TORCH_FR_BUFFER_SIZE": 0, "TORCH_NCCL_TRACE_BUFFER_SIZE": 0}
BACKENDS = ("nccl", "nccl2")
GPU_LAYOUTS = ("ddp", "fsdp", "fsdp1", "tp", "pipeline")


def case(function):
    CASES[function.__name__] = function
    return function


def add(name, function, *arguments, **options):
    CASES[name] = lambda job: function(job, *arguments, **options)


def need(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")


def finishes(job, *words, needs="torch", **settings):
    need(needs)
    job.ranks(*words, **settings).wait()


def fails(job, *words, **settings):
    job.ranks(*words, **settings).wait(succeeds=False)


def fails_under_torchrun(job, *words, needs="torch", **settings):
    need(needs)
    job.launch(*words, **settings).wait(succeeds=False)


def until_stalled(job, step, ranks):
    eventually(lambda: len({s["rank"] for s in job.read().named("stall", step=step)}) == ranks)


def hangs(job, *words, step=5, ranks=2, **settings):
    job.ranks(*words, ranks=ranks, **STALL | settings)
    until_stalled(job, step, ranks)


# Hangs, mismatches and deaths

add("hang", hangs, "ddp_job.py", "--fault", "hang", ranks=3, trace_first=2)
add("chain", hangs, "faulty_job.py", "--fault", "chain", "--rank", 2, ranks=3)
add("other_operation", hangs, "ddp_job.py", "--fault", "mismatch")
add("other_dtype", finishes, "faulty_job.py", "--fault", "dtype", "--rank", 0)
add("other_size", finishes, "faulty_job.py", "--fault", "size")
add("timeout", fails_under_torchrun, "faulty_job.py", "--fault", "hang", "--timeout", 4)
add("pause", finishes, "faulty_job.py", "--fault", "pause", "--delay", 3, **STALL)
add("raises", fails_under_torchrun, "ddp_job.py", "--fault", "raise", trace_first=0, trace_every=0)
RANK_0 = "--rank", 0, "--work", 0.2
add("killed", fails_under_torchrun, "faulty_job.py", "--fault", "kill", *RANK_0)
add("vanished", fails, "faulty_job.py", "--fault", "kill", *RANK_0)
add("exited", fails, "faulty_job.py", "--fault", "exit", *RANK_0)


@case
def dead_link(job):
    def both_wait():
        last = {stall["rank"]: stall for stall in job.read().named("stall")}
        return sum(bool(stall["stall.in_flight"]) for stall in last.values()) == 2

    job.ranks("dead_link_job.py", **STALL)
    eventually(both_wait)


@case
def slow_join(job):
    """`joining` beside `out` is the run as it stood before the last rank came."""
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 3}
    start = functools.partial(job.fork, JOBS / "faulty_job.py", "--steps", 3, instrument=True)
    for rank in (0, 1):
        start(RANK=rank, **world, **TO_FILES, **STALL)
    until_stalled(job, None, ranks=2)
    shutil.copytree(job.out, job.folder / "joining")
    start(RANK=2, **world, **TO_FILES, **STALL).wait()


@case
def killed_under_spawn(job):
    (job.folder / "tmp").mkdir()
    job.fork(JOBS / "api_job.py", "killed", free_port(), TMPDIR=job.folder / "tmp")
    job.wait(succeeds=False)


@case
def raises_under_spawn(job):
    job.fork(JOBS / "api_job.py", "failing").wait(succeeds=False)


@case
def ctrl_c_on_a_hang(job):
    job.ranks("faulty_job.py", "--fault", "hang")
    eventually(lambda: len(job.read().named("rank 0", step=4)) == 1)
    time.sleep(4)
    job.signal(signal.SIGINT).wait(succeeds=False)


def stopped(job, number):
    job.ranks("faulty_job.py", "--steps", 10_000, "--work", 0.1)
    eventually(lambda: len(job.read().named("rank 1")) > 3)
    job.signal(number).wait(succeeds=False)


add("ctrl_c", stopped, signal.SIGINT)
add("terminated", stopped, signal.SIGTERM)


@case
def worker_raises(job):
    job.fork(JOBS / "worker_error_job.py", instrument=True).wait(succeeds=False)


# Patterns


def has_stopped(job):
    """Every rank has ended, or stalled after its last step."""
    telemetry = job.read()

    def is_over(rank, process):
        stalls, lanes = telemetry.named("stall", rank=rank), telemetry.steps(rank)
        went_on = max((lane.end for lane in lanes if not lane.get("step.partial")), default=0)
        return process.poll() is not None or any(s.end > went_on and s.seconds > 3 for s in stalls)

    return all(is_over(rank, process) for rank, process in enumerate(job.processes))


def start_parting(job, name, **settings):
    size = 3 if name in ("groups_in_another_order", "ring_of_receives") else 2
    device = gpu.simulated() if "gpu" in name else {}
    return job.ranks("parting_job.py", name, ranks=size, **device, **settings)


def parts(job, name):
    start_parting(job, name, stall_timeout=3)
    eventually(lambda: has_stopped(job))


PARTINGS = [
    "short_shard",
    "time_limit",
    "last_stage_converges",
    "short_shard_on_a_gpu",
    "empty_batch",
    "lone_metric",
    "layer_drop",
    "groups_in_another_order",
    "counts_devices",
    "ring_of_receives",
    "stuck_download",
    "killed_worker",
    "huge_tensor",
    "stuck_after_a_harmless_skip",
    "one_pass_more",
    "one_pass_fewer",
    "error_behind_a_barrier",
    "stuck_in_a_retry",
]
for name in PARTINGS:
    add(name, parts, name)


def times_out(job, name):
    start_parting(job, name, stall_timeout=3)
    eventually(lambda: job.processes[0].poll() is not None and has_stopped(job))


for name in ("busy_past_the_timeout", "stuck_past_the_timeout"):
    add(name, times_out, name)

# Gloo aborts these, since their sizes differ, and then only a launcher can speak for a rank.
add("trainer_stops", fails_under_torchrun, "parting_job.py", "trainer_stops", needs="transformers")
add("save_on_rank_0", fails_under_torchrun, "parting_job.py", "save_on_rank_0")
add("wrong_size", fails_under_torchrun, "parting_job.py", "wrong_size")


@case
def holds_the_gil(job):
    words = *torchrun(), JOBS / "parting_job.py", "holds_the_gil"
    job.start(TORCH_OTEL, "run", "--", *words, stall_timeout=3)
    eventually(lambda: "still running" in job.output)
    stalls = len(job.read().named("stall", rank=0))
    eventually(lambda: len(job.read().named("stall", rank=0)) > stalls)
    time.sleep(5)  # in which a second verdict would come


@case
def stubborn_rank(job):
    if "shutdown-timeout" not in torchrun_source():
        pytest.skip("this torchrun waits 30 s before it kills")
    script = "parting_job.py", "aborts_beside_a_stubborn_rank"
    job.launch(*script, options=["--shutdown-timeout", 1]).wait(succeeds=False)


def torchrun_source():
    folder = importlib.util.find_spec("torch").submodule_search_locations[0]
    with open(f"{folder}/distributed/run.py") as file:
        return file.read()


@case
def preempted(job):
    job.launch("parting_job.py", "trains_on", trace_first=2, trace_every=0)
    eventually(
        lambda: job.read().named("progress", rank=1) and len(job.read().column("step", 1)) >= 30
    )
    job.signal(signal.SIGTERM).wait(succeeds=False)


@case
def restarted(job):
    job.launch("parting_job.py", "crashes_once", options=["--max-restarts", 1]).wait()


@case
def restarted_under_one_name(job):
    job.launch("restarting_job.py", options=["--max-restarts", 1], run_id="kept").wait()


# Stragglers and waste

add("slow_data", finishes, "ddp_job.py", "--fault", "data", "--delay", 0.2)
LATE = "--fault", "backward", "--steps", 70, "--since", 50, "--delay", 0.1, "--work", 0.02
add("late_straggler", finishes, "faulty_job.py", *LATE)
PAIRS = "--pairs", "--fault", "forward", "--work", 0.15, "--delay", 0.1
add("straggler_in_a_subgroup", finishes, "faulty_job.py", *PAIRS, ranks=4)

BACKGROUND = ["heartbeat", "save", "second_model", "probe", "warm_up"]
for name in BACKGROUND:
    add(f"beside_{name}", finishes, "background_job.py", name)
add("slow_beside_threads", finishes, "background_job.py", "slow", *BACKGROUND[:3])
add("slow_beside_a_skip", finishes, "background_job.py", "slow", "skip")
add("hang_beside_heartbeat", hangs, "background_job.py", "hang", "heartbeat")
add("lone_process", finishes, "lone_job.py", ranks=1)

WASTE = [
    "slow_dataset",
    "steady_prefetcher",
    "restarted_workers",
    "slow_disk",
    "evaluation_on_rank_0",
    "evaluation_by_loader",
    "changing_shapes",
    "slow_logging",
    "leak",
]
FIXED = "slow_dataset:fixed", "restarted_workers:fixed"
add("waste", finishes, "waste_job.py", "--seed", 2, "--steps", 24, *WASTE, *FIXED, launcher=False)
ONE_LINE = ["anomaly_mode", "profiler_left_on", "buffers", "resuming", "slow_loader", "slow_worker"]
TWINS = [f"{name}{twin}" for name in ONE_LINE for twin in ("", ":fixed")]
add(
    "one_line",
    finishes,
    "one_line_job.py",
    *TWINS,
    "loss_in_a_loop",
    "profiler_repeats",
    launcher=False,
)
add(
    "debug_detail",
    finishes,
    "one_line_job.py",
    "reduces_by_hand",
    launcher=False,
    TORCH_DISTRIBUTED_DEBUG="DETAIL",
)
add("hugging_face", finishes, "trainer_waste_job.py", "hugging_face", needs="transformers")
add("lightning", finishes, "trainer_waste_job.py", "lightning", needs="lightning")

for name in ("tp-fsdp", "pipeline-fsdp"):
    words = "--steps", 12, "--block-seconds", 0.016, "--fault", "slow", "--rank", 2, "--slowdown", 2
    add(f"slow_{name}", finishes, "parallel_job.py", "--layout", name, *words, ranks=4)
# A busy host adds as much to a short sleep as to a long one, which evens the stages out.
HEAVY = "--layout", "pipeline-fsdp", "--fault", "heavy-stage", "--block-seconds", 0.08, "--steps", 6
add("heavy_stage", finishes, "parallel_job.py", *HEAVY, ranks=4)
for name in ("table_wise", "data_parallel"):
    add(f"torchrec_{name}", finishes, "lopsided_job.py", name, needs="torchrec")

for name, words, size in (
    ("baseline", [], 2),
    ("slow", ["--part", "data", "--extra", 0.05, "--bucket", 1], 2),
    ("alone", ["--batch", 4], 1),
):
    words = "compared_job.py", "--steps", 32, *words
    add(f"compared_{name}", finishes, *words, ranks=size, stack_sample_rate=20)

for name in ("even", "heavy"):
    add(f"profiled_{name}", finishes, "profiled_job.py", name, 24, profile_steps="10-12")

DEMOS = ("straggler", "input-bound", "hang", "pipeline")
for name in DEMOS:
    add(f"demo_{name}", lambda job, name: job.start(TORCH_OTEL, "demo", name).wait(), name)


def under_run(job, device):
    words = JOBS / "parallel_job.py", "--fault", "slow", "--device", device, "--steps", 14
    variables = gpu.simulated() if device == "cuda" else {}
    job.start(TORCH_OTEL, "run", "--", *torchrun(), *words, **variables).wait()


for name in ("cpu", "cuda"):
    add(f"under_run_{name}", under_run, name)


# Frameworks

OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "RAY_USAGE_STATS_ENABLED": 0}
FRAMEWORKS = {
    "hugging_face": "transformers",
    "lightning": "lightning",
    "deepspeed": "deepspeed",
    "trl": "trl",
    "timm": "timm",
    "ray": "ray",
    "torchtitan-fsdp": "torchtitan",
    "torchtitan-interleaved": "torchtitan",
    "megatron-data": "megatron",
    "megatron-pipeline": "megatron",
}
"""With the package that each needs."""


def framework(job, name, health):
    need(FRAMEWORKS[name])
    script, *layout = name.split("-")
    words = JOBS / "frameworks" / f"{script}_job.py", *layout, health
    settings = OFFLINE | {"HF_HOME": job.folder / "cache", "DS_ACCELERATOR": "cpu"}
    if script == "megatron":
        settings |= gpu.simulated() | {"TORCHDYNAMO_DISABLE": 1}
    if script == "ray":
        alone = "unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"
        job.start(*alone, TORCH_OTEL, "run", "--", sys.executable, *words, **settings).wait()
    else:
        job.start(TORCH_OTEL, "run", "--", *torchrun(), *words, **settings).wait()


for name in FRAMEWORKS:
    for health in ("healthy", "slow"):
        add(f"framework_{name}_{health}", framework, name, health)


# On a GPU


def on_a_gpu(job, layout, backend, *more, **settings):
    words = "--device", "cuda", "--layout", layout, "--backend", backend, "--steps", 14, *more
    return job.ranks("parallel_job.py", *words, **gpu.for_ranks(), **settings).wait()


def hangs_on_a_gpu(job, *words, step=8, ranks=2):
    hangs(job, *words, step=step, ranks=ranks, **gpu.for_ranks(ranks), **NO_FLIGHT_RECORDER)


def stuck(layout, fault, *more):
    return "parallel_job.py", "--device", "cuda", "--layout", layout, "--fault", fault, *more


def aborted_by_nccl(job, fault):
    """Its timeout is far shorter than our own stall timeout."""
    words = stuck("ddp", fault, "--timeout", 8)
    job.launch(*words, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=100, **gpu.simulated())
    assert "SIGABRT" in job.wait(succeeds=False).output


AHEAD = "--sync-every", 10
SLOW_LINK = {"SIMULATED_GPU_BYTES_PER_SECOND": 5e6}
DRIFT = {"SIMULATED_GPU_CLOCK_DRIFT": 1e-4}  # as far off as any crystal could be
for backend in BACKENDS:
    add(f"{backend}_heavy_stage", on_a_gpu, "pipeline", backend, "--fault", "heavy-stage", *AHEAD)
    for name in GPU_LAYOUTS:
        add(f"{backend}_healthy_{name}", on_a_gpu, name, backend, *AHEAD, **SLOW_LINK)
        add(f"{backend}_slow_{name}", on_a_gpu, name, backend, "--fault", "slow", *AHEAD, **DRIFT)
        words = stuck(name, "stuck-device", "--backend", backend, *AHEAD)
        add(f"{backend}_stuck_device_{name}", hangs_on_a_gpu, *words)
for name in ("tp", "fsdp1"):
    add(f"gpu_stuck_host_{name}", hangs_on_a_gpu, *stuck(name, "stuck-host"))
add("gpu_waits_in_turn", hangs_on_a_gpu, *stuck("tp-fsdp", "stuck-device", "--rank", 2), ranks=4)
for name, step in (
    ("transfers_then_stuck", 6),
    ("stuck_in_backward", 5),
    ("graph_not_replayed", 5),
    ("graph_stuck_inside", 0),
):
    add(f"gpu_{name}", hangs_on_a_gpu, "gpu_faults_job.py", name, step=step)
for name in ("stuck-host", "stuck-device"):
    add(f"gpu_aborted_{name}", aborted_by_nccl, name)
add("gpu_throttled", on_a_gpu, "ddp", "nccl", "--fault", "slow", SIMULATED_GPU_THROTTLED=1)
add("gpu_without_nvml", on_a_gpu, "ddp", "nccl", "--fault", "slow", SIMULATED_GPU_NVML="hang")


@case
def gpu_host_bound(job):
    words = "host_bound_job.py", "many_kernels", "reads_back", "copies_back"
    job.ranks(*words, ranks=1, launcher=False, **gpu.for_ranks(1)).wait()


@case
def gpu_one_line(job):
    alone = {"ranks": 1, "launcher": False, **gpu.for_ranks(1)}
    job.ranks("one_line_job.py", "reads_back", "reads_back:fixed", **alone).wait()
    job.ranks("one_line_job.py", "launches_block", CUDA_LAUNCH_BLOCKING=1, **alone).wait()


def gpu_scenarios(job, backend, how, *chosen, **settings):
    words = "gpu_scenarios.py", backend, how, *chosen
    return job.ranks(*words, launcher=False, **gpu.for_ranks(), **settings).wait()


JUDGED = "slow_loader", "timing_off", "stalled_stream"
JUDGED += "graph_of_a_step", "graph_on_one_rank", "graph_of_compute"
JUDGED += "graph_synchronous", "graph_side_stream", "graph_that_the_job_keeps"
for backend in BACKENDS:
    add(f"{backend}_scenarios", gpu_scenarios, backend, "instrumented", *JUDGED)
