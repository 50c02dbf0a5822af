"""A process that imports torch once, and then forks a copy of itself for each script to run.

`forking.py` starts it, and sends it one JSON request a line on the socket named in its arguments.
It has one thread and never initializes CUDA, so that forking it is safe.
"""

import atexit
import builtins
import contextlib
import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys
import tempfile
import types
from pathlib import Path

# Importing these is most of the time that a short rank takes.
PRELOADED = (
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.run",
    "torch.distributed.tensor.parallel",
    "google.protobuf.json_format",
    "opentelemetry.exporter.otlp.proto.common.metrics_encoder",
    "opentelemetry.instrumentation.instrumentor",
    "opentelemetry.sdk.metrics.export",
    "opentelemetry.sdk.trace.export",
)
PR_SET_CHILD_SUBREAPER = 36
STATUS = "_FORK_SERVER_EXIT_STATUS"


def preload():
    """Returns the environment variables that the imports set."""
    before, path = dict(os.environ), list(sys.path)
    gc.disable()  # collections take a third of the imports' time
    for name in PRELOADED:
        importlib.import_module(name)
    sys.path[:] = path  # torch 2.8 adds a temporary folder
    # A fork that collects these objects copies all their pages, and pauses for up to a second.
    gc.collect()
    gc.freeze()
    gc.enable()
    assert not sys.modules["torch"].cuda.is_initialized()
    return {name: value for name, value in os.environ.items() if before.get(name) != value}


def serve(connection):
    """Returns a request in each forked child. In the server, returns None once the client goes."""
    with connection, connection.makefile("rb") as requests, contextlib.suppress(ConnectionError):
        for line in requests:
            request = json.loads(line)
            if "poll" in request:
                ended, status = os.waitpid(request["poll"], os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if ended else None
            elif (answer := os.fork()) == 0:
                return request
            connection.sendall(b"%s\n" % json.dumps(answer).encode())
    return None


def kill_descendants():
    """As a subreaper, this process inherits the children of each child that it kills."""
    while children := [pid for pid, parent in parents() if parent == os.getpid()]:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def parents():
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it has ended since the listing
            yield int(path.parent.name), int(path.read_bytes().rpartition(b")")[2].split()[1])


def become_new_process(request, set_by_imports):
    """Gives this child what a newly started process would have."""
    os.setsid()
    os.chdir(request["cwd"])
    with open(request["log"], "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(set_by_imports | request["environment"])
    tempfile.tempdir = None  # so that TMPDIR is read again
    # A shell's background jobs and nohup hand these down ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    # Python reseeds `random` after a fork by itself.
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def load_main(arguments):
    """The code and the globals that `python *arguments` would run."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.path.insert(0, "")
        return compile(arguments[1], "<string>", "exec"), vars(main)
    script = Path(arguments[0]).absolute()
    sys.argv, main.__file__ = arguments, str(script)
    sys.path.insert(0, str(script.resolve().parent))
    return compile(script.read_bytes(), script, "exec"), vars(main)


def run(connection, set_by_imports):
    """It returns only in a child, which then leaves through the interpreter's own exit."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    request = serve(connection)
    if request is None:
        kill_descendants()
        os._exit(0)  # unloading torch takes a second, and nothing here needs it

    become_new_process(request, set_by_imports)
    code, namespace = load_main(request["arguments"])
    if request["instrument"]:
        importlib.import_module("torch_otel").instrument()
    try:
        exec(code, namespace)
        status = 0
    except BaseException as error:
        status = 1 if isinstance(error, Exception) else getattr(error, "code", "by a signal") or 0
        error.__traceback__ = error.__traceback__.tb_next
        sys.excepthook = from_the_scripts_frame(sys.excepthook, error.__traceback__)
        raise
    finally:
        os.environ[STATUS] = str(status)


def leave_without_unloading():
    """The last exit handler. Unloading torch would take longer than most of the scripts do."""
    if (status := os.environ.get(STATUS, "")).isdecimal():
        sys.stdout.flush(), sys.stderr.flush()
        os._exit(int(status))


def from_the_scripts_frame(hook, frames):
    return lambda kind, error, _: hook(kind, error.with_traceback(frames), frames)


if __name__ == "__main__":
    if sys.path[0] == str(Path(__file__).resolve().parent):
        del sys.path[0]
    atexit.register(leave_without_unloading)
    run(socket.socket(fileno=int(sys.argv[1])), preload())
