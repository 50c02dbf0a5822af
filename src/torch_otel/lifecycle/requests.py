"""Looks for requests to profile, in the run's folder and at `serve`. A rank opens no port.

Each has a thread of its own, since a disk or a server may never answer.
"""

from __future__ import annotations

import contextlib
import http.client
import threading
import time
from collections.abc import Callable
from urllib.parse import urlencode, urlsplit

from opentelemetry.instrumentation.utils import suppress_instrumentation
from opentelemetry.util.re import parse_env_headers

from torch_otel.capture.guard import guarded
from torch_otel.capture.recorder import Recorder
from torch_otel.export import files, otlp, sdk
from torch_otel.model import profile_request
from torch_otel.model.profile_request import Request

_LOOKS_EVERY_S, _RETRIES_AFTER_S, _ANSWERS_WITHIN_S = 1.5, 30.0, 90.0


def listen(recorder: Recorder, take: Callable[[Request], object]) -> None:
    """Until the recorder retires."""
    seen = [0]

    @guarded
    @suppress_instrumentation()
    def keep_looking(look: Callable[[], bytes | None]) -> None:
        while not recorder.tape.is_closed and (text := look()) is not None:
            with contextlib.suppress(ValueError):
                request, own = Request.of(text), recorder.identity
                if request.attempt == own.attempt_id and request.id != seen[0]:
                    seen[0] = request.id
                    if request.ranks is None or own.rank in request.ranks:
                        take(request)
            time.sleep(_LOOKS_EVERY_S)

    def in_folder() -> bytes:
        path = files.run_folder(recorder.identity.run_id) / profile_request.FILE
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(profile_request.MOST_BYTES)
        return b""

    def at_serve() -> bytes | None:
        return _ask(url, {"attempt": recorder.identity.attempt_id, "seen": seen[0]})

    url = recorder.settings.serve_url or _endpoint_that_may_be_serve()
    for look in (in_folder, at_serve) if url else (in_folder,):
        threading.Thread(
            target=keep_looking, args=[look], name="torch-otel-requests", daemon=True
        ).start()


def _endpoint_that_may_be_serve() -> str:
    is_sent = sdk.OTLP in sdk.exporter_names("traces") and otlp.protocol("traces") != "grpc"
    return (otlp.endpoint("traces") or "").removesuffix("/v1/traces") * is_sent


def _ask(url: str, query: dict[str, object]) -> bytes | None:
    """`serve` holds the question until it has a request. None if this is some other server."""
    headers = dict(parse_env_headers(otlp.setting("traces", "HEADERS") or "", liberal=True))
    try:
        parts = urlsplit(url)
        kind = (
            http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        )
        opened = kind(parts.hostname or "", parts.port, timeout=_ANSWERS_WITHIN_S)
        with contextlib.closing(opened) as connection:
            path = f"{parts.path.rstrip('/')}{profile_request.PATH}?{urlencode(query)}"
            connection.request("GET", path, headers=headers)
            if (response := connection.getresponse()).getheader("Torch-Otel"):
                return response.read(profile_request.MOST_BYTES)
            if response.status not in (502, 503, 504):
                return None
    except (ValueError, http.client.BadStatusLine) as error:
        if not isinstance(error, http.client.RemoteDisconnected):
            return None
    except (OSError, http.client.HTTPException):
        pass
    time.sleep(_RETRIES_AFTER_S)
    return b""
