"""Traces from Jaeger's `/api/v3`, which speaks OTLP JSON."""

from __future__ import annotations

import base64
import heapq
import http.client
import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from datetime import datetime, timezone
from itertools import chain
from typing import Any
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from torch_otel.model import names
from torch_otel.report.collected import otlp
from torch_otel.report.collected.otlp import Span
from torch_otel.report.errors import MALFORMED, InputError

PAGE = 200
"""Traces in a reply. A full reply may have left some out, so its period is asked for in halves.

A short one may have too: Cassandra stops after so many index rows, newest first. So we ask again for
what came before its oldest trace, until a reply is empty.
"""
_INDEX_ROWS = 3
_TIMEOUT_S = 30
_MOST_BYTES = 512 * 2**20
_MOST_REQUESTS = 5000
_NS = 10**9
_UI_PAGE = re.compile(r"/(search|trace/(?P<trace>[0-9a-fA-F]+))/?$")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the user's credentials somewhere that they didn't name."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


class Jaeger:
    """A client for one Jaeger. Credentials go only to the user's address, and into no message."""

    def __init__(self, url: str, headers: dict[str, str], lookback_s: float) -> None:
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise InputError(f"not a URL: {error}") from None
        page = _UI_PAGE.search(parts.path)
        prefix = parts.path[: page.start()] if page else parts.path.rstrip("/")
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{prefix}"
        self.trace_id = page["trace"] if page else None
        self.notes: list[str] = []
        self._services = parse_qs(parts.query).get("service")
        self._headers = dict(headers)
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
            self._headers.setdefault("Authorization", f"Basic {base64.b64encode(login).decode()}")
        self._opener = urllib.request.build_opener(_NoRedirects)
        self.earliest = max(time.time_ns() - int(lookback_s * _NS), _NS)
        self.begin_reading()

    def begin_reading(self) -> None:
        self._requests = 0
        self._latest = time.time_ns() + 86_400 * _NS  # a host's clock may be ahead

    def services(self) -> list[str]:
        """Those that have a rank's spans."""
        if self._services:
            return self._services
        reply = self._get("services", {})
        if reply is None:
            raise InputError(
                f"{self.url}: no /api/v3 here; give the address of Jaeger's UI (port 16686)"
            )
        return [service for service in self._listed(reply, "services") if self._has_ranks(service)]

    def trace(self, trace_id: str) -> list[Span]:
        return self._spans(self._get(f"traces/{trace_id}", {}) or [])[0]

    def search(self, service: str, operation: str | None, since: int) -> Iterator[Span]:
        periods, known = [(since, self._latest)], set[str]()
        while periods:
            start, end = periods.pop()
            query = {
                "query.service_name": service,
                "query.start_time_min": _timestamp(start),
                "query.start_time_max": _timestamp(end),
                "query.num_traces": PAGE,  # the name before Jaeger 2.16
                "query.search_depth": PAGE,
            }
            if operation:
                query["query.operation_name"] = operation
            # Newer releases spell the parameters in camelCase, and each ignores the other spelling.
            query |= {_camel_case(name): value for name, value in query.items()}
            found, traces = self._spans(self._get("traces", query) or [])
            yield from found
            inside = ([at for at in starts if start <= at <= end] for starts in traces.values())
            if not (starts := sorted(filter(None, inside), key=max)):
                continue
            is_news, is_full = not known.issuperset(traces), len(traces) >= PAGE
            known.update(traces)
            if self._requests >= _MOST_REQUESTS or (is_full and end - start <= _NS // 1000):
                self.notes[:] = ["Jaeger cut its replies short, so some traces may be missing."]
            elif is_full:
                middle = max(starts[len(starts) // 2])
                middle = middle if start < middle < end else (start + end) // 2
                periods += [(start, middle), (middle, end)]
            elif is_news:
                periods.append((start, max(starts[0])))
            else:  # a long trace's spans may have used up the index rows, and hidden others
                read = heapq.nlargest(_INDEX_ROWS * PAGE, chain.from_iterable(starts))
                if (before := read[-1] - 1000) > start:  # Jaeger keeps microseconds
                    periods.append((start, before))

    def _has_ranks(self, service: str) -> bool:
        operations = self._listed(self._get("operations", {"service": service}) or [], "operations")
        return any(re.fullmatch(r"rank \d+", str(each.get("name"))) for each in operations) or any(
            each.get("name") == names.STEP for each in operations
        )

    def _listed(self, reply: list[Any], key: str) -> list[Any]:
        try:
            return [each for document in reply for each in document.get(key) or ()]
        except MALFORMED:
            raise InputError(f"{self.url}: the list of {key} is not Jaeger's") from None

    def _spans(self, reply: list[Any]) -> tuple[list[Span], dict[str, list[int]]]:
        """Ours, and by trace the start of every span in the reply, ours or not."""
        try:
            starts: dict[str, list[int]] = {}
            for span in (
                span
                for document in reply
                for resource in document.get("result", document).get("resourceSpans") or ()
                for scope in resource.get("scopeSpans") or ()
                for span in scope.get("spans") or ()
            ):
                starts.setdefault(span["traceId"], []).append(int(span["startTimeUnixNano"]))
            return list(otlp.spans(reply)), starts
        except MALFORMED as error:
            raise InputError(f"{self.url}: the reply is not OTLP: {error}") from None

    def _get(self, route: str, query: dict[str, Any]) -> list[Any] | None:
        """The reply's documents, or None for "not found", which is how Jaeger says "no traces"."""
        self._requests += 1
        try:
            request = urllib.request.Request(
                f"{self.url}/api/v3/{route}?{urlencode(query)}", headers=self._headers
            )
            with self._opener.open(request, timeout=_TIMEOUT_S) as response:
                body = response.read(_MOST_BYTES + 1)
                missing = getattr(response, "length", None)
        except urllib.error.HTTPError as error:
            with error:
                if error.code == 404:
                    return None
                raise InputError(f"{self.url}: {_explain(error)}") from None
        except http.client.IncompleteRead:
            raise InputError(f"{self.url}: the reply was cut off") from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            raise InputError(f"{self.url}: can't reach Jaeger: {cause}") from None
        if len(body) > _MOST_BYTES:
            raise InputError(f"{self.url}: a reply is over 512 MiB; use a shorter --lookback")
        if missing:
            raise InputError(f"{self.url}: the reply was cut off")
        return self._parse(body.decode(errors="replace").strip())

    def _parse(self, text: str) -> list[Any]:
        decoder, documents = json.JSONDecoder(), []
        try:
            while text:
                document, end = decoder.raw_decode(text)
                documents.append(document)
                text = text[end:].lstrip()
        except (ValueError, RecursionError):
            problem = (
                "was cut off" if text.startswith("{") else "is not JSON; is this Jaeger's UI port?"
            )
            raise InputError(f"{self.url}: the reply {problem}") from None
        return documents


def _explain(error: urllib.error.HTTPError) -> str:
    status = f"HTTP {error.code} {error.reason}"
    if error.code in (401, 403):
        return f'{status}; pass credentials with --header "Authorization: ..."'
    if 300 <= error.code < 400:
        return f"{status}, to {error.headers.get('Location')}; give that address, or log in with --header"
    return f"{status}: {error.read(200).decode(errors='replace')}"


def _camel_case(name: str) -> str:
    return re.sub(r"_(\w)", lambda found: found[1].upper(), name)


def _timestamp(ns: int) -> str:
    seconds = datetime.fromtimestamp(ns // _NS, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S")
    return f"{seconds}.{ns % _NS:09d}Z"
