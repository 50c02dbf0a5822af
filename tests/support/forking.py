"""Starts Python scripts as forks of a process that has already imported torch.

A fork differs from a new process in five ways: torch is imported before anything else happens,
the garbage collector passes over what that import made, the forks of one server share a hash seed,
their stacks have more frames at the bottom, and they end once their exit handlers have run.
"""

import atexit
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

# The loader, Python and torch may read these as they start, so each set of values has its own server.
READ_AT_START = ("LD_", "PYTHON", "OMP_", "MKL_", "CUDA_", "TORCH", "PYTORCH_")
MOST_SERVERS = 3  # each holds a copy of torch

_servers = {}  # the most recently used comes last


def fork(arguments, *, environment, cwd, log, instrument):
    """Like `Popen([python, *arguments])`, where they begin with a script or with `-c`."""
    return _server_for(environment).fork(arguments, environment, cwd, log, instrument=instrument)


def _server_for(environment):
    variables = {k: v for k, v in environment.items() if k.startswith(READ_AT_START)}
    key = frozenset(variables.items())
    server = _servers.pop(key, None) or ForkServer(variables)
    for other_key, other in list(_servers.items()):
        if len(_servers) >= MOST_SERVERS and not other.running:
            _servers.pop(other_key).close()
    _servers[key] = server
    return server


@atexit.register
def close_servers():
    while _servers:
        _servers.popitem()[1].close()


class Connection:
    """The client's end of `fork_server.py`. Any thread may ask it.

    When the connection closes, even because this process was killed, the server kills everything
    that descends from it and exits.
    """

    def __init__(self, connection):
        self.running = set()  # the forks whose status has not been collected
        self._asking = threading.Lock()
        self._connection, self._answers = connection, connection.makefile("rb")

    def fork(self, arguments, environment, cwd, log, *, instrument):
        request = {
            "arguments": [str(word) for word in arguments],
            "environment": environment,
            "cwd": str(cwd),
            "log": str(log),
            "instrument": instrument,
        }
        return ForkedProcess(self, self.ask(request), request["arguments"])

    def ask(self, request):
        with self._asking:
            self._connection.sendall(b"%s\n" % json.dumps(request).encode())
            answer = self._answers.readline()
        if not answer:
            raise ConnectionError("the fork server has ended; its error is on standard error")
        return json.loads(answer)


class ForkServer(Connection):
    """Starts a server of its own."""

    def __init__(self, variables):
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self._owner = os.getpid()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(READ_AT_START)}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("fork_server.py"), str(theirs.fileno())],
                env=inherited | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C must leave it to clean up
            )

    def close(self):
        if os.getpid() == self._owner:  # and not a fork of the client, which shares the socket
            self._connection.shutdown(socket.SHUT_RDWR)
            self._process.wait()
        self._answers.close()
        self._connection.close()


class ForkedProcess:
    """The part of `subprocess.Popen` that tests use, for a child of a fork server."""

    def __init__(self, server, pid, args):
        self._server, self.pid, self.args, self.returncode = server, pid, args, None
        server.running.add(pid)

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.ask({"poll": self.pid})
            if self.returncode is not None:
                self._server.running.remove(self.pid)
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:  # until its status is collected, no other process can have its id
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
