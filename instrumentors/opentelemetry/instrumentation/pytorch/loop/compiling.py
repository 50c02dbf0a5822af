"""A span for each compilation of `torch.compile`. Private API: torch 2.8 to 2.16."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch_otel.model import names
from torch_otel.probe import Call, Probe

if TYPE_CHECKING:
    from torch_otel.probe import Operation

_LATER_WORK = ("LAZY_BACKWARD", "CUDAGRAPH_RECORDING")
"""What is compiled only when it is first run, after Dynamo has returned."""
_LONGEST_GUARD = 400


class _Local(threading.local):
    frame: Operation | None = None
    later: Operation | None = None


def install(probe: Probe) -> None:
    local = _Local()

    def compile_frame(call: Call) -> Iterator[None]:
        if local.frame or probe.process.is_loader_worker:
            return
        code = call.argument(0, "code")
        attributes = {
            names.COMPILE_TRIGGER: "dynamo",
            names.CODE_FILE: code.co_filename,
            names.CODE_LINE: code.co_firstlineno,
            names.CODE_FUNCTION: code.co_name,
        }
        operation = local.frame = probe.begin_operation(names.COMPILE, attributes)
        try:
            yield
        finally:
            local.frame = None
            operation.finish(None)  # Dynamo raises to say that a frame will run uncompiled

    def explain_recompilation(call: Call) -> Iterator[None]:
        yield
        if local.frame and call.result:
            local.frame.attributes[names.COMPILE_GUARD] = _guard(str(call.result[0]))

    def begin_later_work(call: Call) -> None:
        trigger = call.argument(1, "args").callback_trigger.name
        if trigger in _LATER_WORK and not (local.frame or local.later):
            attributes = {names.COMPILE_TRIGGER: trigger.lower()}
            local.later = probe.begin_operation(names.COMPILE, attributes)

    def autotune(call: Call) -> Iterator[None]:
        """Torch has a callback for it, and never fires that."""
        if not (local.frame or local.later):
            with probe.operation(call, names.COMPILE, {names.COMPILE_TRIGGER: "triton_autotuning"}):
                yield

    def end_later_work(call: Call) -> None:
        operation, local.later = local.later, None
        if operation:
            operation.finish(None)

    def patch_frames(module: Any) -> None:
        probe.observe(module, "_compile", compile_frame)
        probe.observe(module, "get_and_maybe_log_recompilation_reasons", explain_recompilation)

    def patch_callbacks(module: Any) -> None:
        # Not a callback of our own, which `torch.compiler.reset()` would drop.
        probe.observe(module.CompilationCallbackHandler, "run_start_callbacks", begin_later_work)
        probe.observe(module.CompilationCallbackHandler, "run_end_callbacks", end_later_work)

    probe.when_imported("torch._dynamo.convert_frame", patch_frames)
    probe.when_imported("torch._dynamo.callback", patch_callbacks)
    probe.when_imported(
        "torch._inductor.runtime.triton_heuristics",
        lambda module: probe.observe(module.CachingAutotuner, "benchmark_all_configs", autotune),
    )


def _guard(reason: str) -> str:
    """Without the number of the earlier compilation before it, and the source lines after it."""
    first_line = re.sub(r"^\S*\d+/\d+: ", "", reason.strip()).partition("\n")[0]
    return first_line.partition("  # ")[0].strip()[:_LONGEST_GUARD]
