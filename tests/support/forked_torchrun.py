"""Torchrun's own agent, instrumented, whose ranks are forks and so don't each import torch.

`Job.launch` runs this in a fork. Only the call that starts a rank's process is replaced.
"""

import os
import socket
import sys
from pathlib import Path

import fork_server
import forking

del sys.path[0]
ours, theirs = socket.socketpair()
if os.fork() == 0:  # before anything is instrumented, and while there is one thread
    ours.close()
    fork_server.run(theirs, {})
else:
    theirs.close()
    import torch.distributed.run
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    import torch_otel

    def start_rank(handler, args, env):
        _python, _unbuffered, *arguments = args
        return server.fork(arguments, env, Path.cwd(), "/dev/stdout", instrument=True)

    server = forking.Connection(ours)
    SubprocessHandler._popen = start_rank
    torch_otel.instrument()
    torch.distributed.run.main()
