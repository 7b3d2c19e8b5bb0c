"""Running an ASGI application in uvicorn until SIGINT or SIGTERM."""

import errno
import os
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from pipeline.common.errors import Argument, UserError

_SHUTDOWN_TIMEOUT_SECONDS = 60


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], object]) -> None:
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's handler, do not raise the signal again after the shutdown, so that `run` returns."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True


def run_server(app: ASGIApp, host: str, port: int, on_ready: Callable[[str], object] = lambda url: None) -> None:
    """Serve `app`, and return once a signal has arrived and the requests in flight are answered.

    `on_ready` receives the server's URL when it accepts requests. Port 0 selects a free port.
    """
    config = uvicorn.Config(
        app,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    with _bind_socket(host, port) as listener:
        url_host = f"[{host}]" if ":" in host else host
        url = f"http://{url_host}:{listener.getsockname()[1]}"
        _Server(config, lambda: on_ready(url)).run([listener])


def _bind_socket(host: str, port: int) -> socket.socket:
    # asyncio disables Nagle's algorithm, which delays a response by 40 ms, only if the protocol is stated.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":  # on Windows, this option would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen()
    except OSError as error:
        listener.close()
        is_port_error = error.errno in (errno.EADDRINUSE, errno.EACCES)
        hint = Argument("port", 0) if is_port_error else Argument("host", "127.0.0.1")
        raise UserError(t"Cannot listen on {host}, port {port}: {error.strerror}. Try {hint}.") from None
    return listener
