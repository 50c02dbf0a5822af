"""Every telemetry name, defined once. docs/reference/telemetry.md is made from this file."""

from __future__ import annotations

from typing import NamedTuple

SCOPE = "opentelemetry.instrumentation.pytorch"
FORMAT_VERSION = 2

# Spans. Collectives are named after their operation, phases after the phase, lanes `rank N`.
STEP = "step"
SETUP = "setup"
INTERVAL = "interval"
EPOCH = "epoch"
STALL = "stall"
PROGRESS = "progress"
RANK_EXIT = "rank.exit"
INIT_PROCESS_GROUP = "init_process_group"
NEW_GROUP = "new_group"
DDP_INIT = "ddp.init"
CHECKPOINT_SAVE = "checkpoint.save"
CHECKPOINT_LOAD = "checkpoint.load"
EVALUATION = "evaluation"
COMPILE = "compile"
DEVICE_ERROR = "device.error"
GRAPH_REPLAY = "cuda_graph.replay"
PLAN = "torchrec.plan"
PLAN_WAIT = "torchrec.plan.wait"
ESTIMATE = "torchrec.estimate"
PIPELINE_INIT = "torchrec.pipeline.init"
MODEL_PARALLEL_INIT = "torchrec.model_parallel.init"
TABLE_EVENT = "torchrec.table"

PHASES = ("data", "forward", "backward", "optimizer")
GRAPH_PHASE = "graph"
"""A replay of a CUDA graph that holds a backward pass, whose phases can't be told apart."""
CAUSES = (*PHASES, "gc", "other")
"""What a rank's own time in a step divides into."""
OWN_TIME = (*CAUSES, GRAPH_PHASE)
"""The same, with the part that only a job with CUDA graphs has."""
COMPUTE = ("forward", "backward", "optimizer", GRAPH_PHASE)
INTERRUPTIONS = ("checkpoint", "evaluation", "compilation", "rollout")
PAUSES = ("waiting", *INTERRUPTIONS, "paused")
"""The rest of a step and its gap, which is not own time."""
ACTIVITIES = ("compute", "data", "communication", *INTERRUPTIONS, "gc", "other", "paused")
"""What a rank's time from its first step to its last divides into. All waiting is communication."""
COPYING_BACK = "copying_back"
"""What a stack sample is of, if its line calls `cpu()` or `tolist()`."""
LOADING = ("reading", "transforming", "collating", "handing_over")
"""What the making of a batch divides into."""
OBSERVED = ("losses", "replicas", "inputs", "switches", "reads", "buffers", "skipped", "profile")
"""The kinds of `RUN_OBSERVED`."""

# Attributes of spans. The reference is made from these groups and their docstrings.

# On: All spans in a step
STEP_NUMBER = "pytorch.step.number"
"""From 0 in each attempt."""
STEP_GLOBAL = "pytorch.step.global"
"""The job's own number, from a trainer or `set_step`."""

# On: `rank N`, `stall`, `rank.exit`
WORLD_SIZE = "pytorch.world_size"
LOCAL_RANK = "pytorch.local_rank"
HOST = "host.name"
"""Where the rank runs."""

# On: `rank N`, `progress`, `rank.exit`
LAUNCH_ID = "pytorch.launch.id"
RESTART_COUNT = "pytorch.launch.restart_count"
"""Under `torchrun`: an id that one agent's attempts share, and how many came before this one."""
JOB_SCHEDULER = "pytorch.job.scheduler"
JOB_NAME = "pytorch.job.name"
JOB_ID = "pytorch.job.id"
"""`slurm`, `ray` or `kubernetes`, and its names for the job. On Kubernetes they are `k8s.job.name` and
`k8s.job.uid` from `OTEL_RESOURCE_ATTRIBUTES`, or else the pod's name without its suffix."""
UNDER_RUN = "torch_otel.under_run"
"""True under `torch-otel run`."""

# On: `stall`, `rank.exit`
TRAIL = "pytorch.rank.trail"
"""What the rank did just before, as a JSON text: see below."""

# On: `rank N`, `progress`, `rank.exit`
FORMAT = "torch_otel.format"
"""The format, 2."""

# On: Any span
CLOCK_SHIFT = "torch_otel.clock.shift"
"""After the wall clock was set back: by how many nanoseconds, as a negative number. The report takes it off
again."""

# On: `rank N` in a step
STEP_MODE = "pytorch.step.mode"
"""`train`, `evaluate` or `predict`."""
STEP_TIMING = "pytorch.step.timing"
"""`host` or `device`. Phases have it too, with `pytorch.step.phase`."""
STEP_GAP = "pytorch.step.gap.duration"
STEP_GC = "pytorch.step.gc.duration"
"""The time since the last step, and in garbage collection."""
STEP_COMMUNICATION = "pytorch.step.communication.duration"
STEP_EXPOSED = "pytorch.step.communication.exposed.duration"
"""The time with any collective in flight, and the part of that in which the training thread waited for
one."""
STEP_DEVICE_IDLE = "pytorch.step.device.idle.duration"
"""On a GPU, the time in which it waited for the host."""
STEP_UNMEASURED = "pytorch.step.unmeasured"
"""Why the step is left out of verdicts: `cuda_graph`, `no_device_timing`, `unmarked_wait`, `too_many_phases`,
`dropped_records` or `profiled`."""
STEP_ITEMS = "pytorch.step.items."
STEP_THROUGHPUT = "pytorch.step.throughput."
"""Such as `samples` or `tokens`."""
MEMORY = "pytorch.memory."
MEMORY_FILES = "pytorch.memory.mapped_files"
"""`usage.<kind>` and `limit.<kind>`, in scheduled steps and on running out of memory. Mapped files are the
part of `process` that the kernel can take back."""
DDP = "pytorch.ddp."
"""On a step, the statistics that describe it, named as the metrics are. On `ddp.init`, each key of the
logging data, typed."""
STEP_PARTIAL = "pytorch.step.partial"
STEP_JOINED = "pytorch.step.joined"
"""Written before its end, on a stall or failure. Only shadowed, under `join()`."""

# On: `rank N` in a step, `progress`, `rank.exit`
STEP_BLOCKS = "pytorch.steps.blocks"
"""The rows of the steps since the last such span, as JSON texts of up to 2,000 bytes."""
RUN_STEPS = "pytorch.run.steps"
RUN_SEGMENTS = "pytorch.run.segments"
"""How many steps it has taken, and those that began a segment."""
RUN_DURATION = "pytorch.run.duration"
RUN_ITEMS = "pytorch.run.items."
"""From the first step's start to the end of this one, and the items of every step in that time. Of training
steps, once there are any."""
RUN_WARM_UP = "pytorch.run.warm_up.duration"
RUN_WARM_UP_ITEMS = "pytorch.run.warm_up.items."
"""The part of those that was warm-up, once it is over."""
RUN_TIME = "pytorch.run.time."
RUN_TEARDOWN = "pytorch.run.teardown.duration"
"""As the metric `pytorch.training.time`, and at the exit the part of its `setup` that came after the last
step."""
RUN_INTERRUPTIONS = "pytorch.run.interruptions"
"""A JSON text for each of the 8 costliest sources of checkpoints, evaluations and compilations since the
first step: `name`, `api`, `background`, `calls`, `seconds`, `place` and the last failed `guard`."""
RUN_PLACES = "pytorch.run.places"
"""A JSON text for each of the 12 costliest lines inside compute, 12 outside it, and the costliest of
`startup`, `recording_stacks`, `copying_back` and each part of loading: `activity`, `share` of the rank's time, `file`,
`line`, `function` and `code`. Only when the samples cover a tenth more time, and at the exit."""
RUN_OBSERVED = "pytorch.run.observed."
"""JSON texts with what the checks and profiles saw, by kind: `losses`, `replicas`, `inputs`, `switches`,
`reads`, `buffers`, `skipped` and `profile`. Only when a kind changes, and at the exit. Their keys may
change."""
RUN_MEMORY = "pytorch.run.memory."
"""Up to 32 readings spread over the run: `step`, `process` less its mapped files, and `device_allocated`.
Only when there is a new one."""
RUN_LOADER = "pytorch.run.loader."
"""Of the training loader: `dataset` (its class), `batch_size`, `num_workers`, `prefetch_factor`,
`persistent_workers`, `pin_memory`, and `packed` if its batches look so."""
RUN_THREADS = "pytorch.run.cpu.threads"
RUN_CORES = "pytorch.run.cpu.cores"
RUN_CPU_QUOTA = "pytorch.run.cpu.quota"
RUN_CPU_QUEUED = "pytorch.run.cpu.queued.duration"
"""Torch's threads, the cores that they may use (such as `0-15`), the container's limit in cores, and the main
thread's wait for a core."""
RUN_FLOPS = "pytorch.run.flops.count"
FLOPS_SOURCE = "pytorch.step.flops.source"
RUN_FLOPS_PER_TOKEN = "pytorch.run.flops.per_token"
"""This rank's operations so far, where the count is from, and our estimate for a token."""
RUN_DEVICE = "pytorch.run.device"
RUN_FLOPS_PEAK = "pytorch.run.flops.peak"
"""The GPU's model, and its operations a second."""
RUN_UNMEASURED = "pytorch.run.unmeasured."
"""How many steps so far were unmeasured."""
RUN_UNSEEN_COMMUNICATION = "pytorch.run.unseen_communication"
"""A library that the rank has set up and that communicates outside c10d, or a way of waiting that we can't see."""
RUN_OVERHEAD = "pytorch.run.overhead"
"""The CPU that we have used, over the steps so far."""
RUN_SHADOWED = "pytorch.run.shadowed_steps"
"""How many it has only shadowed, under `join()`."""
RUN_THROTTLED = "pytorch.run.throttled."
"""The share of readings so far in which the GPU's clocks were held down."""
RUN_GROUPS = "pytorch.run.groups"
"""A JSON text for each group that this rank has used or been told the role of, 32 at most: `group`, `ranks`
(such as `0-3`), and where known `role`, its `source` and `mesh_dimension`. It is not on `progress`."""
RUN_CALLS = "pytorch.run.calls"
"""A JSON text for each operation, group and origin, 64 at most, over every call so far: `operation`, `group`,
`origin`, `calls`, `errors`, `size` (in all), `timed` (calls with a duration), `seconds` (in all), and their
`p50`, `p95` and `p99` to within 2%, or null if none was timed. Those with the most calls come first."""

# On: `rank N` in a step
STEP_OUTLINE = "pytorch.step.outline"
"""Every phase, call and wait of the step in a compact form, for the replay."""
SCHEDULE = "pytorch.pipeline.schedule"
STAGE_COUNT = "pytorch.pipeline.stages"
MICROBATCH_COUNT = "pytorch.pipeline.microbatches"
"""The schedule's class, and how many stages and microbatches it has in all."""
LOCAL_STAGES = "pytorch.pipeline.local_stages"
STAGE_PARAMETERS = "pytorch.pipeline.parameters"
"""The stages that this rank runs, and how many parameters they hold."""

# On: A pipeline's `forward` and `backward`
STAGE = "pytorch.pipeline.stage"
MICROBATCH = "pytorch.pipeline.microbatch"
"""From 0."""
GRADIENTS = "pytorch.pipeline.gradients"
"""`inputs` or `weights`, where a zero-bubble schedule splits the backward pass."""

# On: Work on a thread that doesn't drive the steps
THREAD_ID = "thread.id"
THREAD_NAME = "thread.name"
"""It is shown, and is no part of any step's figures."""

# On: `rank.exit`
EXIT_CODE = "pytorch.rank.exit_code"
"""From the parent. Negative for a signal."""
STOPPED_BY = "pytorch.rank.stopped_by"
"""From the parent: `launcher`, or `signal` for one from outside. The span begins when the rank was told to
stop."""
LAST_CALLS = "pytorch.rank.last_calls"
OOM_KILLS = "pytorch.rank.oom_kills"
"""From the parent: a JSON text for each of the last 64 operations, and the cgroup's out-of-memory kills since
the rank joined."""
ATTEMPT_SUCCESSOR = "pytorch.attempt.successor"
"""A rank that stalls while joining exports under a provisional id. If it then joins, this closes that run and
gives the real id."""

# On: `setup`
TORCH_VERSION = "pytorch.version"
BACKEND_VERSION = "pytorch.backend.version"
ACCELERATOR_VERSION = "pytorch.accelerator.version"
DRIVER_VERSION = "pytorch.driver.version"
"""Of torch, the backend, CUDA or ROCm, and NVIDIA's driver."""

# On: `epoch`
EPOCH_NUMBER = "pytorch.epoch.number"
EPOCH_STEPS = "pytorch.epoch.steps"
EPOCH_ITEMS = "pytorch.epoch.items."
EPOCH_THROUGHPUT = "pytorch.epoch.throughput."
"""From 0, with its steps, and its items and throughput by unit."""

# On: `init_process_group`, `new_group`
GROUP_RANKS = "pytorch.collective.group_ranks"
"""Such as `0-3` or `0-56:8` (a stride). Failed collectives have it too."""
TIMEOUT = "pytorch.collective.timeout"
"""With the group, its size, backend and mesh dimension."""
GROUP_IS_LOCAL = "pytorch.collective.local_synchronization"
"""True for a group that only its members create."""

# On: `ddp.init`
DDP_CLASS = "pytorch.ddp.class"
"""The class of the wrapper."""

# On: `checkpoint.save`, `checkpoint.load`
CHECKPOINT_API = "pytorch.checkpoint.api"
"""Which of the calls it is."""

# On: Checkpoints, `new_group` and `evaluation`
CODE_FILE = "code.file.path"
CODE_LINE = "code.line.number"
CODE_FUNCTION = "code.function.name"
"""The line of your code that it came from."""

# On: `compile`
COMPILE_TRIGGER = "pytorch.compile.trigger"
"""`dynamo` for a function, which the three `code.*` attributes name. `lazy_backward`, `triton_autotuning` or
`cudagraph_recording` for what is compiled when it first runs."""
COMPILE_GUARD = "pytorch.compile.failed_guard"
"""Why an earlier compilation of the function didn't fit."""

# On: `stall`
STALL_DURATION = "pytorch.stall.duration"
"""It repeats each time that this doubles, and at least every 30 minutes."""
STALL_REASON = "pytorch.stall.reason"
"""`compilation`, `checkpoint`, an active wait counter of yours, or `idle`."""
STALL_GROUPS = "pytorch.stall.groups"
"""A JSON text per group: its ranks, and the last sequence issued and completed. On a GPU, also the last that
its stream has `arrived` at."""
STALL_IN_FLIGHT = "pytorch.stall.in_flight"
STALL_HISTORY = "pytorch.stall.history"
"""A JSON text per operation, 32 at most. `arrived` is false for one that the stream has not got to. `place`
is the line that issued one on a GPU outside the phases. A side thread's is in flight only if it is stuck
too."""
STALL_CPU = "pytorch.stall.cpu.utilization"
"""The share of the last seconds in which the training thread ran, or wanted to. On Linux."""
STALL_ERROR_TYPE = "exception.type"
STALL_ERROR_MESSAGE = "exception.message"
STALL_ERROR_STACK = "pytorch.stall.exception_stacktrace"
"""An error that has ended the training loop, and that the rank is still handling."""
STALL_DEVICE = "pytorch.stall.device"
"""What the compute stream is doing."""
STACK = "code.stacktrace"
"""The training thread's stack."""
STALL_AUTOGRAD_STACK = "pytorch.stall.autograd_stacktrace"
"""That of autograd's own thread, in a backward pass on a GPU."""
STALL_WORKER_STACK = "pytorch.stall.worker_stacktrace"
"""That of a loader's worker that is making a batch."""
STALL_UNRESPONSIVE = "pytorch.stall.unresponsive"
"""True where the launcher wrote the stall, since no Python thread of the rank runs."""

# On: A collective
OPERATION = "pytorch.collective.operation"
"""The span's name."""
GROUP = "pytorch.collective.group"
"""Torch's name for the group, with `#2` added in a process's second world. On metrics, its mesh dimension
where known."""
GROUP_SIZE = "pytorch.collective.group_size"
BACKEND = "pytorch.collective.backend"
MESH_DIMENSION = "pytorch.collective.mesh_dimension"
"""Of the group."""
ROLE = "pytorch.collective.group_role"
"""`data`, `sharded_data`, `tensor`, `pipeline`, `expert` or `context`, where a library says."""
SEQUENCE = "pytorch.collective.sequence"
"""From 1, and equal on all ranks. Per peer and direction for transfers. 0 for a call that the backend
rejected."""
SIZE = "pytorch.collective.size"
DTYPE = "pytorch.collective.dtype"
"""In bytes, as the next table defines it, and the type of the elements."""
SPARSE = "pytorch.collective.sparse"
"""True where the size is that of indices and values."""
TIMING = "pytorch.collective.timing"
"""How the end is known: `completion` (its future, or the return of a synchronous call), `device` (events),
`wait` (it has no future) or `launch` (it isn't)."""
ORIGIN = "pytorch.collective.origin"
"""`ddp`, `fsdp` (FSDP1 and FSDP2), `deepspeed`, `torchrec` or `other`."""
DDP_BUCKET = "pytorch.ddp.bucket.index"
FSDP_MODULE = "pytorch.fsdp.module"
"""The bucket, or the module's name. Two DDP models in one backward pass share a count."""
PEER = "pytorch.collective.peer"
ROOT = "pytorch.collective.root"
"""As a global rank."""
BUS_BANDWIDTH = "pytorch.collective.bus_bandwidth"
"""Size / duration x factor, in bytes a second. The duration includes waiting for other ranks."""

# On every span, or only on metrics, findings and TorchRec's spans
RUN_ID = "pytorch.run.id"
ATTEMPT_ID = "pytorch.attempt.id"
RANK = "pytorch.rank"
ERROR_TYPE = "error.type"
SPANS_OMITTED = "torch_otel.spans_omitted"

# Findings
FINDING_EVENT = "pytorch.finding"
FINDING = "pytorch.finding."
FINDING_EPISODE = "pytorch.finding.episode"
BUDGET_PART = "pytorch.budget.part"

# Steps
STEP_PHASE = "pytorch.step.phase"
STEP_ITEM = "pytorch.step.item"
RUN_PREFIX = "pytorch.run."
ACTIVITY = "pytorch.training.activity"
MEMORY_KIND = "pytorch.memory.kind"
WAIT_COUNTER_NAME = "pytorch.wait_counter.name"

# Collectives and groups
TRANSFERS = ("send", "recv")
DDP_MODULE = "pytorch.ddp.module_name"

# Layout
ROLES = ("data", "sharded_data", "tensor", "pipeline", "expert", "context")
SHARING_ROLES = ("tensor", "pipeline", "context")
"""The members of such a group work on the same samples."""

# Stalls
IDLE = "idle"
"""The reason of a rank that has left its training loop, or that waits for a request."""

# The GPU's health
HW_ID = "hw.id"
HW_NAME = "hw.name"
HW_TYPE = "hw.type"
HW_STATE = "hw.state"
HW_GPU_TASK = "hw.gpu.task"
GPU_CLOCK = "pytorch.gpu.clock"
GPU_THROTTLE_REASON = "pytorch.gpu.throttle.reason"

# TorchRec
PLAN_PREFIX = "torchrec.plan."
PLAN_FINGERPRINT = "torchrec.plan.fingerprint"
PLAN_ERROR_TYPE = "torchrec.plan.error_type"
PLAN_TABLES_OMITTED = "torchrec.plan.tables_omitted"
PLAN_TIER = "torchrec.plan.memory.tier"
PLAN_STATISTIC = "torchrec.plan.memory.statistic"
TABLE_PREFIX = "torchrec.table."
ESTIMATE_PREFIX = "torchrec.estimate."
PIPELINE_PREFIX = "torchrec.pipeline."
PIPELINE_CLASS = "torchrec.pipeline.class"
PIPELINE_TYPE = "torchrec.pipeline.type"
MODEL_PARALLEL_PREFIX = "torchrec.model_parallel."

# Ourselves
DROPPED_KIND = "torch_otel.dropped.kind"
ERROR_PART = "torch_otel.errors.part"


def lane(rank: int) -> str:
    return f"rank {rank}"


class Metric(NamedTuple):
    """An instrument's definition. `kind` is histogram, counter, up-down counter or gauge."""

    name: str
    kind: str
    unit: str
    description: str
    buckets: tuple[float, ...] = ()


METRICS: list[Metric] = []


def _metric(name: str, kind: str, unit: str, description: str, *buckets: float) -> Metric:
    METRICS.append(Metric(name, kind, unit, description, buckets))
    return METRICS[-1]


_SHORT = (0.00005, 0.0002, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 15, 120)
_STEPS = (0.001, 0.01, 0.03, 0.06, 0.12, 0.25, 0.5, 1, 2, 5, 15, 120)
_LONG = (0.01, 0.1, 0.3, 1, 3, 10, 30, 60, 180, 600, 1800)

COLLECTIVE_DURATION = _metric(
    "pytorch.collective.duration", "histogram", "s", "Time from issue to completion", *_SHORT
)
COLLECTIVE_CALLS = _metric("pytorch.collective.calls", "counter", "{call}", "Operations issued")
COLLECTIVE_IO = _metric("pytorch.collective.io", "counter", "By", "Size of the operations issued")
COLLECTIVE_ERRORS = _metric(
    "pytorch.collective.errors", "counter", "{error}", "Operations that failed"
)
COLLECTIVE_ACTIVE = _metric(
    "pytorch.collective.active", "up-down counter", "{call}", "Operations in flight"
)
COLLECTIVE_OLDEST_AGE = _metric(
    "pytorch.collective.oldest_age", "gauge", "s", "Age of the oldest operation in flight"
)
COLLECTIVE_LAST_SEQUENCE = _metric(
    "pytorch.collective.last_sequence", "gauge", "{call}", "Sequence number last issued"
)
STEP_DURATION = _metric("pytorch.step.duration", "histogram", "s", "Step time", *_STEPS)
GAP_DURATION = _metric(STEP_GAP, "histogram", "s", "Time between two steps", *_SHORT)
PHASE_DURATION = _metric(
    "pytorch.step.phase.duration", "histogram", "s", "A phase's total time in a step", *_SHORT
)
BUSY_DURATION = _metric(
    "pytorch.step.busy.duration",
    "gauge",
    "s",
    "Median time a recent step and its gap took, less waiting for communication",
)
GC_TIME = _metric("pytorch.step.gc.time", "counter", "s", "Garbage collection in steps")
COMMUNICATION_TIME = _metric(
    "pytorch.step.communication.time", "counter", "s", "Time in steps with a collective in flight"
)
EXPOSED_TIME = _metric(
    "pytorch.step.communication.exposed.time", "counter", "s", "Of that, time not behind compute"
)
DEVICE_IDLE_TIME = _metric(
    "pytorch.step.device.idle.time", "counter", "s", "Time in which the device waited for the host"
)
ITEMS = _metric("pytorch.step.items", "counter", "{item}", "Items this rank processed")
JOB_ITEMS = _metric(
    "pytorch.job.items", "counter", "{item}", "Items that this rank counts for the job"
)
THROUGHPUT = _metric("pytorch.step.throughput", "gauge", "{item}/s", "Rate in the last step")
LOSS = _metric("pytorch.step.loss", "gauge", "1", "The last value given to backward")
EPOCH_RATE = _metric("pytorch.epoch.throughput", "gauge", "{item}/s", "Rate in the last epoch")
TRAINING_TIME = _metric("pytorch.training.time", "counter", "s", "The rank's time, by activity")
COMPILE_CALLS = _metric("pytorch.compile.calls", "counter", "{call}", "Compilations")
COMPILE_TIME = _metric("pytorch.compile.time", "counter", "s", "Time spent compiling")
FLOPS_UTILIZATION = _metric(
    "pytorch.step.flops.utilization", "gauge", "1", "The last step's share of the device's peak"
)
MEMORY_USAGE = _metric("pytorch.memory.usage", "gauge", "By", "Memory in use")
MEMORY_LIMIT = _metric("pytorch.memory.limit", "gauge", "By", "Memory available")
RANK_INFO = _metric(
    "pytorch.rank.info", "gauge", "{rank}", "1 while the rank runs, 0 once it exits"
)
STALLED_FOR = _metric(STALL_DURATION, "gauge", "s", "Time since the rank last made progress")
WAIT_CALLS = _metric("pytorch.wait_counter.calls", "counter", "{call}", "Waits begun")
WAIT_TIME = _metric("pytorch.wait_counter.time", "counter", "s", "Time spent waiting")
WAIT_ACTIVE = _metric("pytorch.wait_counter.active", "up-down counter", "{call}", "Waits under way")
DDP_ITERATION = _metric(
    DDP + "iteration", "gauge", "{iteration}", "The iteration, from 1, that DDP's gauges describe"
)
DDP_FORWARD = _metric(DDP + "forward_compute_time", "gauge", "s", "Forward compute")
DDP_BACKWARD = _metric(DDP + "backward_compute_time", "gauge", "s", "Backward compute")
DDP_COMMUNICATION = _metric(DDP + "backward_comm_time", "gauge", "s", "Gradient communication")
DDP_OVERLAP = _metric(
    DDP + "backward_compute_comm_overlap_time", "gauge", "s", "Communication during compute"
)
DDP_UNUSED = _metric(DDP + "unused_parameter_size", "gauge", "By", "Parameters with no gradient")
DDP_REBUILT = _metric(DDP + "has_rebuilt_buckets", "gauge", "{flag}", "1 once buckets are rebuilt")
DDP_BUCKETS = _metric(DDP + "num_buckets_reduced", "gauge", "{bucket}", "Buckets reduced")
DDP_COMM_HOOK = _metric(DDP + "comm_hook", "gauge", "{flag}", "1, with the comm hook's name")
GPU_UTILIZATION = _metric("hw.gpu.utilization", "gauge", "1", "Share of time with a kernel running")
GPU_MEMORY_USAGE = _metric("hw.gpu.memory.usage", "up-down counter", "By", "GPU memory in use")
GPU_MEMORY_LIMIT = _metric("hw.gpu.memory.limit", "up-down counter", "By", "Size of the GPU memory")
GPU_MEMORY_UTILIZATION = _metric(
    "hw.gpu.memory.utilization", "gauge", "1", "Share of the GPU memory in use"
)
GPU_SPEED = _metric("hw.gpu.speed", "gauge", "Hz", "A clock's present frequency")
GPU_SPEED_LIMIT = _metric("hw.gpu.speed.limit", "gauge", "Hz", "A clock's highest frequency")
GPU_THROTTLED = _metric("hw.gpu.throttled", "gauge", "{flag}", "1 while this holds the clocks down")
HW_STATUS = _metric("hw.status", "up-down counter", "1", "1 for the state that the GPU is in")
HW_TEMPERATURE = _metric("hw.temperature", "gauge", "Cel", "The GPU's temperature")
HW_POWER = _metric("hw.power", "gauge", "W", "Power that the GPU draws")
HW_ERRORS = _metric("hw.errors", "counter", "{error}", "ECC errors since the driver was loaded")
PLAN_DURATION = _metric("torchrec.plan.duration", "histogram", "s", "Planning time", *_LONG)
PLAN_MEMORY = _metric("torchrec.plan.memory", "gauge", "By", "Estimated memory of a rank")
DROPPED = _metric("torch_otel.dropped", "counter", "{item}", "Telemetry left out at a limit")
ERRORS = _metric("torch_otel.errors", "counter", "{error}", "Faults inside torch-otel")
CPU_TIME = _metric("torch_otel.cpu.time", "counter", "s", "CPU that torch-otel used in the rank")

# Those of `serve` and `run`, and not of a rank.
FINDING_ACTIVE = Metric(FINDING + "active", "gauge", "{finding}", "1 while it holds, then 0")
FINDING_COST = Metric(FINDING + "cost", "gauge", "1", "Its share of the time")
GOODPUT = Metric("pytorch.run.goodput", "gauge", "1", "The share of the run that was compute")
WASTED = Metric("pytorch.run.wasted", "counter", "s", "Rank-seconds that were not compute")
SERVED_RUNS = Metric("torch_otel.serve.runs", "gauge", "{run}", "Runs that are being judged")
VERDICT_METRICS = FINDING_ACTIVE, FINDING_COST, GOODPUT, WASTED, SERVED_RUNS
