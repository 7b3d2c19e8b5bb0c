"""Access control for an ASGI application: the Host header, the Origin header and an optional API key.

A web page on another site can make a browser send requests to a loopback port. The Origin check refuses those, and the
Host check refuses a site that points its own DNS name at this machine in order to pass the Origin check.
"""

import hmac
import ipaddress
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeline.common.errors import Argument, UserError

_MIN_API_KEY_LENGTH = 16
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d{1,5})?", re.ASCII)
_RESPONSE_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
]


class SecurityMiddleware:
    """Refuses a request with a JSON `detail`: 400 for its Host, 403 for its Origin, 401 for its key.

    Without `api_key`, the Host must be a loopback address or one of `allowed_hosts`. With it, any IP address is valid
    too, and every path outside `public_paths` needs the header `Authorization: Bearer KEY`.
    """

    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None = None,
        allowed_hosts: Collection[str] = (),
        public_paths: Collection[str] = (),
    ) -> None:
        self._app = app
        self._api_key = api_key
        self._allowed_hosts = {host.lower() for host in allowed_hosts}
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_RESPONSE_HEADERS]
            await send(message)

        refusal = self._check_request(scope["path"], Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _check_request(self, path: str, headers: Headers) -> JSONResponse | None:
        """Return the response that refuses the request, or None if it is allowed."""
        host = headers.get("host", "").lower()
        if not self._is_host_allowed(host):
            expected = "an IP address" if self._api_key else "a loopback address"
            detail = f"Invalid Host header {host!r}: expected localhost, {expected} or an allowed host name."
            return JSONResponse({"detail": detail}, 400)
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return JSONResponse({"detail": f"Invalid Origin header {origin!r}: expected this server's origin."}, 403)
        if self._api_key and path not in self._public_paths and not _has_bearer_token(headers, self._api_key):
            detail = "The API key is missing or wrong: expected the header 'Authorization: Bearer KEY'."
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        return None

    def _is_host_allowed(self, host_header: str) -> bool:
        match = _HOST_HEADER.fullmatch(host_header)
        if match is None:
            return False
        host = match["ipv6"] or match["name"]
        if is_loopback_host(host) or host in self._allowed_hosts:
            return True
        return bool(self._api_key) and _parse_ip_address(host) is not None


def check_api_key(host: str, api_key: str | None) -> None:
    """Raise `UserError` if `api_key` is weak, or if there is none and `host` is not a loopback address."""
    if api_key is None:
        if not is_loopback_host(host):
            raise UserError(
                t"{Argument('host', host)} is reachable from other machines, so it needs an API key. Set the "
                t"environment variable STAGEFIT_API_KEY to a secret of at least {_MIN_API_KEY_LENGTH} characters."
            )
    elif len(api_key) < _MIN_API_KEY_LENGTH or not all("!" <= character <= "~" for character in api_key):
        raise UserError(f"Invalid API key: expected at least {_MIN_API_KEY_LENGTH} ASCII characters, without spaces.")


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address. No name is resolved."""
    address = _parse_ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _has_bearer_token(headers: Headers, expected_token: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode("latin-1"), expected_token.encode())
