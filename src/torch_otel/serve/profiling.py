"""Holds each request to profile until the job's ranks have asked for it."""

from __future__ import annotations

import asyncio
import contextlib

from torch_otel.model.profile_request import Request

_HELD_S, _KEPT_S = 45.0, 60.0
_MOST_REQUESTS = 256


class Requests:
    """Only the event loop calls it. A rank's question waits here, so a rank asks about once a minute."""

    def __init__(self) -> None:
        self._by_attempt: dict[str, Request] = {}
        self._news = asyncio.Event()

    def post(self, request: Request) -> None:
        """Raises `ValueError` if there are too many."""
        if len(self._by_attempt) >= _MOST_REQUESTS:
            raise ValueError("too many requests to profile are waiting")
        self._by_attempt[request.attempt] = request
        asyncio.get_running_loop().call_later(_KEPT_S, self._forget, request)
        self.wake()

    def wake(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def next_for(self, attempt: str, seen: str) -> bytes:
        """Empty if none comes."""
        if not self._unseen(attempt, seen):
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._news.wait(), _HELD_S)
        return self._unseen(attempt, seen)

    def _unseen(self, attempt: str, seen: str) -> bytes:
        request = self._by_attempt.get(attempt)
        return request.as_json() if request and str(request.id) != seen else b""

    def _forget(self, request: Request) -> None:
        if self._by_attempt.get(request.attempt) is request:
            del self._by_attempt[request.attempt]
