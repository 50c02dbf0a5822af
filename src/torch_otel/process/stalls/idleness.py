"""Tells a rank with nothing to do from one that is stuck. Only our thread uses it."""

from __future__ import annotations

from torch_otel.capture.recorder import Recorder
from torch_otel.capture.system import loop_site, places
from torch_otel.model.records import Place
from torch_otel.process.state import RankState
from torch_otel.process.work import Collective

_WAITS_FOR_INPUT = (
    "/queue.py",
    "/queues.py",
    "/selectors.py",
    "/socket.py",
    "/connection.py",
    "/zmq/",
)
_WAITS_FOR_A_REPLY = ("/subprocess.py", "/http/client.py", "/httpcore/")
"""A download or a child process waits in those files too, and is no request."""
_REQUESTS = 3
"""A broadcast that has come this often before is how a server's ranks get their work."""


def has_left_its_loop(state: RankState, recorder: Recorder) -> bool:
    """As a notebook has, once its training cell is done."""
    driver = state.position.thread
    frame = places.all_frames().get(driver.id) if driver and recorder.loop_site else None
    if frame is None or state.position.start is not None or _own_calls(state):
        return False
    return not _is_in_torch(places.stack_of(frame)) and loop_site.has_left(
        recorder.loop_site, frame
    )


def serves(state: RankState, recorder: Recorder, stack: list[Place]) -> bool:
    """It has no means to train, and waits for input, or for the rank that does."""
    if recorder.has_optimizer or state.position.thread or not state.calls.recent:
        return False
    if calls := _own_calls(state):
        alike = sum(call.request == calls[0].request for call in list(state.calls.recent))
        return calls[0].name == "broadcast" and alike > _REQUESTS
    if _is_in_torch(stack) or any(w in at.file for at in stack[-6:] for w in _WAITS_FOR_A_REPLY):
        return False
    return any(w in at.file for at in stack[-2:] for w in _WAITS_FOR_INPUT)


def _own_calls(state: RankState) -> list[Collective]:
    """Those that are in flight, or that hold its device up."""
    on_host = [call for call in list(state.calls.unfinished.values()) if call.in_flight]
    is_busy = state.probed is not None and state.probed.busy
    on_device = [*state.calls.holding, *state.calls.unreached] if is_busy else []
    calls = (each for each in (*on_device, *on_host) if isinstance(each, Collective))
    return [call for call in calls if call.thread is state.driver]


def _is_in_torch(stack: list[Place]) -> bool:
    """Such as in a loader or a checkpoint. The frames of its launchers are there all along."""
    launchers = ("/torch/multiprocessing/", "/torch/distributed/elastic/", "/_contextlib.py")
    return any("/torch/" in at.file and not any(w in at.file for w in launchers) for at in stack)
