"""The cause of a failed download, in one sentence with its remedy."""

import errno
import http.client
import socket
import ssl
import urllib.error
from collections.abc import Iterator

_DISK_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def describe_download_failure(error: BaseException) -> str:
    """Return the cause of an `error` from urllib or from an HTTP client that chains its exceptions."""
    causes = list(_iterate_causes(error))
    for cause in causes:
        if description := _describe_http_error(cause) or _describe_system_error(cause):
            return description
    return f"{type(causes[-1]).__name__}: {causes[-1]}"


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _describe_http_error(error: BaseException) -> str | None:
    response = error if isinstance(error, urllib.error.HTTPError) else getattr(error, "response", None)
    if response is None:
        return None
    status = response.code if isinstance(response, urllib.error.HTTPError) else response.status_code
    if status == 429:
        delay = response.headers.get("Retry-After", "")
        wait = f"in {delay} seconds" if delay.isdecimal() else "later"
        return f"the server limits the rate of requests (HTTP 429). Try again {wait}."
    if status in (401, 403, 407, 451):
        return f"access is forbidden (HTTP {status}). Check any access token, proxy or firewall."
    if status in (404, 410):
        return f"the server has no such file (HTTP {status})."
    return f"the server failed (HTTP {status}). Try again later." if status >= 400 else None


def _describe_system_error(error: BaseException) -> str | None:
    match error:
        case socket.gaierror():
            return "the host name was not resolved, so this machine may be offline. Check the connection."
        case ssl.SSLCertVerificationError():
            return "the server's TLS certificate is not trusted. Behind a proxy, set SSL_CERT_FILE to its certificate."
        case TimeoutError():
            return "the server did not answer in time. Check the connection."
        case ConnectionRefusedError():
            return "the connection was refused. Check any proxy or mirror setting."
        case ConnectionError() | http.client.IncompleteRead():
            return "the connection was interrupted. Try again."
        case OSError(errno=errno.ENETUNREACH | errno.EHOSTUNREACH):
            return "the network is unreachable, so this machine may be offline. Check the connection."
        case OSError() if error.errno in _DISK_ERROR_CODES:
            return f"{error.filename or 'the file'} cannot be written ({error.strerror})."
    return None
