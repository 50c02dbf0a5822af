"""`torch-otel serve`."""

from __future__ import annotations

import argparse
import importlib.util
import os
from pathlib import Path

from torch_otel.model import settings
from torch_otel.report.errors import InputError

TOKEN = "TORCH_OTEL_SERVE_TOKEN"


def serve(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("aiohttp") is None:
        raise InputError(
            "serve needs its extra: pip install 'opentelemetry-instrumentation-pytorch[serve]'"
        )
    import asyncio
    import fcntl

    from torch_otel.live.hook import Hook
    from torch_otel.serve import web
    from torch_otel.serve.store import Limits, Store

    token = os.environ.pop(TOKEN, "").strip() or None  # a hook has no need of it
    if not (token or web.is_loopback(arguments.host)):
        raise InputError(f"to serve on {arguments.host or 'every address'}, set a token in {TOKEN}")
    hook = Hook(arguments.on_finding) if arguments.on_finding is not None else None
    given = {name: getattr(arguments, name) for name in Limits._fields}
    limits = Limits(**{name: value for name, value in given.items() if value is not None})
    folder = Path(arguments.out or settings.load().output_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".serve.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"{folder}: another torch-otel serve is using this folder"
                ) from None
            server = web.Server(Store(folder, limits, hook), token)
            asyncio.run(server.run(arguments.host, arguments.port, arguments.grpc_port))
    except OSError as error:
        raise InputError(f"{error.filename or arguments.host}: {error.strerror}") from None
    return 0
