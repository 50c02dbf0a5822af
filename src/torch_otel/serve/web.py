"""The server's ports: limits, the token, and answers as the OTLP specification has them."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hmac
import ipaddress
import json
import signal
import sys
import traceback
import zlib
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

import grpc
from aiohttp import web
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped,unused-ignore]
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

from torch_otel.model import profile_request
from torch_otel.report.errors import InputError
from torch_otel.serve import profiling, requests
from torch_otel.serve.store import Store

MOST_BYTES = 32 * 2**20
"""Of a request, packed or unpacked."""
_MOST_WAITING_BYTES = 64 * 2**20
_BODY_WITHIN_S = 60.0
_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
_PAGE_HEADERS = {"Refresh": "15", "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
_GRPC_CODES = {400: grpc.StatusCode.INVALID_ARGUMENT, 401: grpc.StatusCode.UNAUTHENTICATED}

T = TypeVar("T")


class Refusal(Exception):
    """With its HTTP status. 503 is the one that a sender retries."""

    def __init__(self, status: int, why: str) -> None:
        super().__init__(why)
        self.status = status


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Server:
    """The event loop only moves bytes. One thread does all the work, in the order that it came."""

    def __init__(self, store: Store, token: str | None) -> None:
        self._store, self._token = store, token
        self._worker = ThreadPoolExecutor(1, "torch-otel-engine")
        self._waiting_bytes = 0
        self._to_profile = profiling.Requests()

    async def run(self, host: str, port: int, grpc_port: int | None) -> None:
        """Until SIGTERM or SIGINT. Raises `OSError` for a port that can't be had."""
        app = web.Application(middlewares=[self._guard])
        app.router.add_post("/v1/traces", self._traces)
        app.router.add_post("/v1/{signal:metrics|logs}", self._discard)
        app.router.add_get(profile_request.PATH, self._next_request)
        app.router.add_post(profile_request.PATH, self._post_request)
        app.router.add_get(f"{profile_request.PATH}/status", self._profiling_status)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/", self._front_page)
        app.router.add_get("/runs.json", self._fleet)
        app.router.add_get("/runs/{name}", self._run_page)
        runner = web.AppRunner(app, auto_decompress=False, access_log=None, shutdown_timeout=3)
        await runner.setup()
        stopping, named = asyncio.Event(), f"[{host}]" if ":" in host else host
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        second = None if grpc_port is None else await self._start_grpc(f"{named}:{grpc_port}")
        await web.TCPSite(runner, host, port).start()
        print(
            f"torch-otel: serving at http://{named}:{runner.addresses[0][1]}",
            file=sys.stderr,
            flush=True,
        )
        while not stopping.is_set():
            await self._tick()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(stopping.wait(), 0.5)
        self._to_profile.wake()
        await runner.cleanup()
        if second:
            await second.stop(1)
        self._store.publisher.flush(2)
        await self._tick()

    async def _tick(self) -> None:
        try:
            await self._work(self._store.tick)
        except Exception:  # a fault of ours in one run must not end the others' alerts
            traceback.print_exc()

    def _work(self, function: Callable[[], T]) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._worker, function)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Any) -> web.StreamResponse:
        try:
            if request.path != "/healthz":
                self._check_token(request.headers.get("Authorization", ""))
                # Or a web page could point a name of its own at this machine, and read the runs.
                if not self._token and not is_loopback(
                    urlsplit(f"//{request.host}").hostname or ""
                ):
                    raise Refusal(403, "with no token, only requests for localhost are answered")
            response: web.StreamResponse = await handler(request)
        except Refusal as refusal:
            response = _reply(request, Status(message=str(refusal)), refusal.status)
            extra = {
                401: ("WWW-Authenticate", 'Basic realm="torch-otel"'),
                503: ("Retry-After", "2"),
            }
            response.headers.update([extra[refusal.status]] if refusal.status in extra else [])
        return response

    def _check_token(self, header: str) -> None:
        """As a bearer's, or as the password that a browser asks for."""
        scheme, _, given = header.encode(errors="replace").strip().partition(b" ")
        if scheme.lower() == b"basic":
            with contextlib.suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        if self._token and not hmac.compare_digest(given.strip(), self._token.encode()):
            raise Refusal(401, 'the token is missing or wrong; send "Authorization: Bearer TOKEN"')

    async def _traces(self, request: web.Request) -> web.Response:
        if request.content_type not in (_PROTOBUF, _JSON):
            raise Refusal(415, f"the content type must be {_PROTOBUF} or {_JSON}")
        with self._holding() as hold:
            try:
                body = await asyncio.wait_for(_body(request, hold), _BODY_WITHIN_S)
            except (ConnectionError, asyncio.TimeoutError):
                raise Refusal(503, "the request did not arrive whole") from None
            sender = request.headers.get("User-Agent", "")
            return _reply(
                request, await self._export(body, sender, is_json=request.content_type == _JSON)
            )

    @contextlib.contextmanager
    def _holding(self) -> Iterator[Callable[[int], None]]:
        """Counts a request's bytes for as long as they are in memory."""
        held = 0

        def hold(count: int) -> None:
            nonlocal held
            if self._waiting_bytes + count > _MOST_WAITING_BYTES:
                raise Refusal(503, "the server is behind; send this again")
            held, self._waiting_bytes = held + count, self._waiting_bytes + count

        try:
            yield hold
        finally:
            self._waiting_bytes -= held

    async def _export(self, body: bytes, sender: str, *, is_json: bool) -> Message:
        is_relayed = not sender.startswith("OTel-OTLP-Exporter-Python")
        try:
            rejected, why = await self._work(
                lambda: self._store.add(
                    requests.batches(body, is_json=is_json), is_relayed=is_relayed
                )
            )
        except InputError as error:
            raise Refusal(400, str(error)) from None
        except OSError as error:
            raise Refusal(503, f"can't keep the spans: {error.strerror}") from None
        reply = trace_service_pb2.ExportTraceServiceResponse()
        if rejected:
            reply.partial_success.rejected_spans = rejected
            reply.partial_success.error_message = why.encode(errors="replace").decode()
        return reply

    async def _discard(self, request: web.Request) -> web.Response:
        """For a job that sends all its signals here. Only traces are needed."""
        return _reply(request, trace_service_pb2.ExportTraceServiceResponse())

    async def _next_request(self, request: web.Request) -> web.Response:
        asked = (request.query.get(key, "") for key in ("attempt", "seen"))
        return _as_ours(await self._to_profile.next_for(*asked))

    async def _post_request(self, request: web.Request) -> web.Response:
        # No web page can send this type without asking first.
        length = request.content_length or 0
        if request.content_type != _JSON or not 0 < length <= profile_request.MOST_BYTES:
            raise Refusal(415, f"a request to profile is a short {_JSON}")
        try:
            self._to_profile.post(profile_request.Request.of(await request.read()))
        except ValueError as error:
            raise Refusal(400, str(error)) from None
        return _as_ours(b"{}")

    async def _profiling_status(self, request: web.Request) -> web.Response:
        try:
            found = await self._work(
                lambda: self._store.for_profiling(request.query.get("run", ""))
            )
        except InputError as error:
            raise Refusal(404, str(error)) from None
        return _as_ours(json.dumps(found).encode())

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _front_page(self, request: web.Request) -> web.Response:
        return _page(await self._work(self._store.front_page))

    async def _fleet(self, request: web.Request) -> web.Response:
        return web.Response(
            text=json.dumps(await self._work(self._store.fleet)), content_type=_JSON
        )

    async def _run_page(self, request: web.Request) -> web.Response:
        try:
            text = await self._work(lambda: self._store.page(request.match_info["name"]))
        except InputError as error:
            raise Refusal(500, str(error)) from None
        if text is None:
            raise Refusal(404, "there is no such run; it may have expired")
        return _page(text)

    async def _start_grpc(self, address: str) -> grpc.aio.Server:
        """The Collector's load-balancing exporter speaks nothing else."""

        async def export(body: bytes, context: Any) -> bytes:
            headers = dict(context.invocation_metadata())
            try:
                self._check_token(headers.get("authorization", ""))
                with self._holding() as hold:
                    hold(len(body))
                    reply = await self._export(body, headers.get("user-agent", ""), is_json=False)
            except Refusal as refusal:
                await context.abort(
                    _GRPC_CODES.get(refusal.status, grpc.StatusCode.UNAVAILABLE), str(refusal)
                )
            return reply.SerializeToString()

        options = [("grpc.max_receive_message_length", MOST_BYTES), ("grpc.so_reuseport", 0)]
        server = grpc.aio.server(options=options, maximum_concurrent_rpcs=64)
        service = trace_service_pb2.DESCRIPTOR.services_by_name["TraceService"].full_name
        methods: dict[str, Any] = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
        try:
            server.add_insecure_port(address)
        except RuntimeError:
            raise OSError(0, f"can't listen on {address}") from None
        await server.start()
        return server


async def _body(request: web.Request, hold: Callable[[int], None]) -> bytes:
    """Unpacked, a piece at a time, so that one that is too large costs no more than the limit."""
    encoding = request.headers.get("Content-Encoding", "identity").strip().lower()
    if encoding not in ("identity", "gzip"):
        raise Refusal(415, "the content encoding must be gzip, or none")
    too_large = Refusal(413, f"a request may have {MOST_BYTES >> 20} MiB, packed or unpacked")
    if (request.content_length or 0) > MOST_BYTES:
        raise too_large
    body, packed, unpacker = bytearray(), 0, zlib.decompressobj(wbits=31)
    try:
        async for piece in request.content.iter_any():
            packed += len(piece)
            if encoding == "gzip":
                piece = unpacker.decompress(piece, MOST_BYTES + 1 - len(body))
            if max(packed, len(body) + len(piece)) > MOST_BYTES:
                raise too_large
            hold(len(piece))
            body += piece
    except zlib.error as error:
        raise Refusal(400, f"not gzip: {error}") from None
    if encoding == "gzip" and (not unpacker.eof or unpacker.unused_data):
        raise Refusal(400, "not one whole gzip stream")
    return bytes(body)


def _reply(request: web.Request, message: Message, status: int = 200) -> web.Response:
    """In the form that the request had."""
    if request.content_type == _PROTOBUF:
        return web.Response(body=message.SerializeToString(), status=status, content_type=_PROTOBUF)
    return web.Response(body=MessageToJson(message).encode(), status=status, content_type=_JSON)


def _page(text: str) -> web.Response:
    return web.Response(text=text, content_type="text/html", headers=_PAGE_HEADERS)


def _as_ours(body: bytes) -> web.Response:
    """The header tells a rank that this is no Collector, and so worth asking again."""
    return web.Response(body=body, content_type=_JSON, headers={"Torch-Otel": "serve"})
