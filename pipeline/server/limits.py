"""The limits on one request, and on all requests in flight. Together they bound the server's memory."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

from starlette.exceptions import HTTPException

type Resource = Literal["requests", "images", "bytes"]

_MAX_REQUESTS_IN_FLIGHT = 64
_MAX_IMAGES_IN_FLIGHT = 256
_MAX_FULL_BODIES_IN_FLIGHT = 8


@dataclass(frozen=True)
class RequestLimits:
    """The field names are keys in the response of `GET /model`."""

    max_bytes: int
    """Of the whole body."""
    max_pixels: int
    """Of each image."""
    max_files: int = 64
    upload_timeout_seconds: float = 30


class ReserveFunction(Protocol):
    def __call__(self, resource: Resource, amount: int) -> None:
        """Add `amount` to the request's reservation, or raise an `HTTPException` with status 503."""


class AdmissionControl:
    """Counts what the requests in flight hold. It must be used from one event loop."""

    def __init__(self, limits: RequestLimits) -> None:
        self._capacities: dict[Resource, int] = {
            "requests": _MAX_REQUESTS_IN_FLIGHT,
            "images": _MAX_IMAGES_IN_FLIGHT,
            "bytes": _MAX_FULL_BODIES_IN_FLIGHT * limits.max_bytes,
        }
        self._totals: Counter[Resource] = Counter()

    @contextmanager
    def admit_request(self) -> Iterator[ReserveFunction]:
        """Reserve one request. Everything that it reserves is released at the end of the block."""
        reserved: Counter[Resource] = Counter()

        def reserve(resource: Resource, amount: int) -> None:
            capacity = self._capacities[resource]
            if self._totals[resource] + amount > capacity:
                detail = f"The server is at its limit of {capacity:,} {resource} in flight. Retry later."
                raise HTTPException(503, detail, {"Retry-After": "1"})
            self._totals[resource] += amount
            reserved[resource] += amount

        try:
            reserve("requests", 1)
            yield reserve
        finally:
            self._totals -= reserved
