"""DDP's logging data, typed. DDP itself gives only strings and integers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch_otel.model.public import public

_FLAGS = frozenset(
    (
        "broadcast_buffers",
        "find_unused_parameters",
        "gradient_as_bucket_view",
        "has_sync_bn",
        "is_multi_device_module",
        "static_graph",
        "has_rebuilt_buckets",
        "can_set_static_graph",
        "join_uneven_inputs",
        "has_error",
    )
)
_INTEGER_LISTS = frozenset(
    (
        "bucket_sizes",
        "device_ids",
        "rebuilt_bucket_sizes",
        "prev_iteration_grad_ready_order_indices",
    )
)


@public
class DDPLoggingData(NamedTuple):
    """Times are in seconds. The run-time fields are None until DDP has sampled an iteration."""

    values: Mapping[str, Any]
    """Every key that this version of torch gives, typed. They can be read as attributes too."""
    module_name: str
    backend_name: str
    rank: int
    world_size: int
    num_parameter_tensors: int
    total_parameter_size_bytes: int
    bucket_cap_bytes: int
    bucket_sizes: list[int]
    dtypes: list[str]
    device_ids: list[int]
    find_unused_parameters: bool
    gradient_as_bucket_view: bool
    static_graph: bool = False
    comm_hook: str | None = None
    iteration: int = 0
    """The iteration, from 1, that the fields below describe."""
    forward_compute_time: float | None = None
    backward_compute_time: float | None = None
    backward_comm_time: float | None = None
    backward_compute_comm_overlap_time: float | None = None
    unused_parameter_size: int | None = None
    has_rebuilt_buckets: bool | None = None
    rebuilt_bucket_sizes: list[int] | None = None

    def __getattr__(self, name: str) -> Any:
        try:
            return self.values[name]
        except KeyError:
            raise AttributeError(f"DDP's logging data has no {name!r}") from None


@public
def ddp_logging_data(model: Any) -> DDPLoggingData:
    """What a `DistributedDataParallel` model, compiled or not, logs. It needs no instrumenting."""
    if not hasattr(model, "_get_ddp_logging_data"):
        raise TypeError(
            f"ddp_logging_data needs a DistributedDataParallel model, not {type(model).__name__}"
        )
    values = read(model)
    known = {name: values[name] for name in DDPLoggingData._fields if name in values}
    return DDPLoggingData(values, **known)


def read(model: Any) -> dict[str, Any]:
    return {key: _typed(key, value) for key, value in model._get_ddp_logging_data().items()}


def _typed(key: str, value: Any) -> Any:
    if key in _FLAGS:
        return bool(value)
    if key in _INTEGER_LISTS or key == "dtypes":
        parts = [part.strip() for part in str(value).split(",") if part.strip()]
        return parts if key == "dtypes" else [int(part) for part in parts]
    if isinstance(value, int) and key.endswith(("_time", "_time_start", "_time_end")):
        return value / 1e9
    return value
