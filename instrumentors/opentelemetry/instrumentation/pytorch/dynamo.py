"""Keeps our code out of `torch.compile`. Private API: torch 2.8 to 2.16."""

from __future__ import annotations

from typing import TypeVar

from torch._C._dynamo import eval_frame

from torch_otel.probe import Function, hidden_from_warnings

F = TypeVar("F", bound=Function)


def skip_frame(function: F, and_callees: bool = False) -> F:
    """Dynamo must not compile this function when it runs under a compiled one."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(
        action.SKIP, action.SKIP if and_callees else action.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def unseen(function: F) -> F:
    """For a wrapper of our own making: neither Dynamo nor a warning takes notice of it."""
    return skip_frame(hidden_from_warnings(function))
