"""A request to profile a running job. A rank takes nothing from it but which steps and ranks."""

from __future__ import annotations

from typing import Annotated

import msgspec

from torch_otel.model.settings import MOST_PROFILED_STEPS

FILE = "profile.request"
"""In a run's folder."""
PATH = "/v1/profile"
"""Of `serve`."""
MOST_BYTES = 2**16
PROFILED = "profiled"
"""Why a step is unmeasured."""


class Request(msgspec.Struct, frozen=True):
    """A rank that hears of it after step `first` begins with its next step."""

    id: int
    attempt: str
    first: Annotated[int, msgspec.Meta(ge=0)]
    steps: Annotated[int, msgspec.Meta(ge=1, le=MOST_PROFILED_STEPS)]
    ranks: list[int] | None = None
    """None is all of them."""

    @classmethod
    def of(cls, text: bytes) -> Request:
        """Raises `ValueError`."""
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise ValueError(f"not a request to profile: {error}") from None

    def as_json(self) -> bytes:
        return msgspec.json.encode(self)
