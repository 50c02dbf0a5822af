"""Every telemetry name, defined once. docs/telemetry.md is checked against this file."""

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

# Identity
RUN_ID = "pytorch.run.id"
ATTEMPT_ID = "pytorch.attempt.id"
ATTEMPT_SUCCESSOR = "pytorch.attempt.successor"
RANK = "pytorch.rank"
LOCAL_RANK = "pytorch.local_rank"
WORLD_SIZE = "pytorch.world_size"
HOST = "host.name"
THREAD_ID = "thread.id"
THREAD_NAME = "thread.name"
FORMAT = "torch_otel.format"
CLOCK_SHIFT = "torch_otel.clock.shift"
ERROR_TYPE = "error.type"
TORCH_VERSION = "pytorch.version"
BACKEND_VERSION = "pytorch.backend.version"
ACCELERATOR_VERSION = "pytorch.accelerator.version"
DRIVER_VERSION = "pytorch.driver.version"
EXIT_CODE = "pytorch.rank.exit_code"
STOPPED_BY = "pytorch.rank.stopped_by"
OOM_KILLS = "pytorch.rank.oom_kills"
LAST_CALLS = "pytorch.rank.last_calls"
TRAIL = "pytorch.rank.trail"
LAUNCH_ID = "pytorch.launch.id"
RESTART_COUNT = "pytorch.launch.restart_count"
SPANS_OMITTED = "torch_otel.spans_omitted"
UNDER_RUN = "torch_otel.under_run"
JOB_SCHEDULER = "pytorch.job.scheduler"
JOB_NAME = "pytorch.job.name"
JOB_ID = "pytorch.job.id"

# Findings
FINDING_EVENT = "pytorch.finding"
FINDING = "pytorch.finding."
FINDING_EPISODE = "pytorch.finding.episode"
BUDGET_PART = "pytorch.budget.part"

# Steps
STEP_NUMBER = "pytorch.step.number"
STEP_GLOBAL = "pytorch.step.global"
STEP_MODE = "pytorch.step.mode"
STEP_PHASE = "pytorch.step.phase"
STEP_ITEM = "pytorch.step.item"
STEP_PARTIAL = "pytorch.step.partial"
STEP_JOINED = "pytorch.step.joined"
STEP_TIMING = "pytorch.step.timing"
STEP_GAP = "pytorch.step.gap.duration"
STEP_GC = "pytorch.step.gc.duration"
STEP_COMMUNICATION = "pytorch.step.communication.duration"
STEP_EXPOSED = "pytorch.step.communication.exposed.duration"
STEP_DEVICE_IDLE = "pytorch.step.device.idle.duration"
STEP_UNMEASURED = "pytorch.step.unmeasured"
STEP_ITEMS = "pytorch.step.items."
STEP_THROUGHPUT = "pytorch.step.throughput."
STEP_BLOCKS = "pytorch.steps.blocks"
RUN_PREFIX = "pytorch.run."
RUN_STEPS = "pytorch.run.steps"
RUN_OVERHEAD = "pytorch.run.overhead"
RUN_UNSEEN_COMMUNICATION = "pytorch.run.unseen_communication"
RUN_SEGMENTS = "pytorch.run.segments"
RUN_DURATION = "pytorch.run.duration"
RUN_ITEMS = "pytorch.run.items."
RUN_UNMEASURED = "pytorch.run.unmeasured."
RUN_SHADOWED = "pytorch.run.shadowed_steps"
RUN_THROTTLED = "pytorch.run.throttled."
RUN_GROUPS = "pytorch.run.groups"
RUN_CALLS = "pytorch.run.calls"
RUN_TIME = "pytorch.run.time."
RUN_TEARDOWN = "pytorch.run.teardown.duration"
RUN_WARM_UP = "pytorch.run.warm_up.duration"
RUN_WARM_UP_ITEMS = "pytorch.run.warm_up.items."
RUN_INTERRUPTIONS = "pytorch.run.interruptions"
RUN_PLACES = "pytorch.run.places"
RUN_MEMORY = "pytorch.run.memory."
RUN_LOADER = "pytorch.run.loader."
RUN_THREADS = "pytorch.run.cpu.threads"
RUN_CORES = "pytorch.run.cpu.cores"
RUN_CPU_QUOTA = "pytorch.run.cpu.quota"
RUN_CPU_QUEUED = "pytorch.run.cpu.queued.duration"
RUN_DEVICE = "pytorch.run.device"
RUN_FLOPS = "pytorch.run.flops.count"
RUN_FLOPS_PEAK = "pytorch.run.flops.peak"
RUN_FLOPS_PER_TOKEN = "pytorch.run.flops.per_token"
FLOPS_SOURCE = "pytorch.step.flops.source"
ACTIVITY = "pytorch.training.activity"
STEP_OUTLINE = "pytorch.step.outline"
MEMORY = "pytorch.memory."
MEMORY_FILES = "pytorch.memory.mapped_files"
MEMORY_KIND = "pytorch.memory.kind"
EPOCH_NUMBER = "pytorch.epoch.number"
EPOCH_STEPS = "pytorch.epoch.steps"
EPOCH_ITEMS = "pytorch.epoch.items."
EPOCH_THROUGHPUT = "pytorch.epoch.throughput."
CHECKPOINT_API = "pytorch.checkpoint.api"
COMPILE_TRIGGER = "pytorch.compile.trigger"
COMPILE_GUARD = "pytorch.compile.failed_guard"
CODE_FILE = "code.file.path"
CODE_LINE = "code.line.number"
CODE_FUNCTION = "code.function.name"
WAIT_COUNTER_NAME = "pytorch.wait_counter.name"

# Collectives and groups
OPERATION = "pytorch.collective.operation"
GROUP = "pytorch.collective.group"
GROUP_SIZE = "pytorch.collective.group_size"
GROUP_RANKS = "pytorch.collective.group_ranks"
GROUP_IS_LOCAL = "pytorch.collective.local_synchronization"
MESH_DIMENSION = "pytorch.collective.mesh_dimension"
BACKEND = "pytorch.collective.backend"
TIMEOUT = "pytorch.collective.timeout"
SEQUENCE = "pytorch.collective.sequence"
SIZE = "pytorch.collective.size"
DTYPE = "pytorch.collective.dtype"
SPARSE = "pytorch.collective.sparse"
TIMING = "pytorch.collective.timing"
ORIGIN = "pytorch.collective.origin"
BUS_BANDWIDTH = "pytorch.collective.bus_bandwidth"
TRANSFERS = ("send", "recv")
PEER = "pytorch.collective.peer"
ROOT = "pytorch.collective.root"
DDP_BUCKET = "pytorch.ddp.bucket.index"
FSDP_MODULE = "pytorch.fsdp.module"
DDP = "pytorch.ddp."
DDP_CLASS = "pytorch.ddp.class"
DDP_MODULE = "pytorch.ddp.module_name"

# Layout
ROLE = "pytorch.collective.group_role"
ROLES = ("data", "sharded_data", "tensor", "pipeline", "expert", "context")
SHARING_ROLES = ("tensor", "pipeline", "context")
"""The members of such a group work on the same samples."""
SCHEDULE = "pytorch.pipeline.schedule"
STAGE_COUNT = "pytorch.pipeline.stages"
MICROBATCH_COUNT = "pytorch.pipeline.microbatches"
LOCAL_STAGES = "pytorch.pipeline.local_stages"
STAGE_PARAMETERS = "pytorch.pipeline.parameters"
STAGE = "pytorch.pipeline.stage"
MICROBATCH = "pytorch.pipeline.microbatch"
GRADIENTS = "pytorch.pipeline.gradients"

# Stalls
STALL_CPU = "pytorch.stall.cpu.utilization"
STALL_ERROR_TYPE = "exception.type"
STALL_ERROR_MESSAGE = "exception.message"
STALL_ERROR_STACK = "pytorch.stall.exception_stacktrace"
STALL_REASON = "pytorch.stall.reason"
IDLE = "idle"
"""The reason of a rank that has left its training loop, or that waits for a request."""
STALL_DURATION = "pytorch.stall.duration"
STALL_GROUPS = "pytorch.stall.groups"
STALL_IN_FLIGHT = "pytorch.stall.in_flight"
STALL_HISTORY = "pytorch.stall.history"
STALL_DEVICE = "pytorch.stall.device"
STALL_AUTOGRAD_STACK = "pytorch.stall.autograd_stacktrace"
STALL_WORKER_STACK = "pytorch.stall.worker_stacktrace"
STALL_UNRESPONSIVE = "pytorch.stall.unresponsive"
STACK = "code.stacktrace"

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
