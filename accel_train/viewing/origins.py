"""Turn away pages of other sites. A browser lets any open tab connect to a websocket, and leaves the check to us."""

import ipaddress
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from accel_train.base.errors import UserError, import_extra

REFUSAL = "This viewer answers only its own page. Open the address that it printed, or localhost through a tunnel.\n"


def is_own_page(origin: str | None, host: str, listens_on: str) -> bool:
    """By a request's Origin and Host headers. The port is the browser's, which a tunnel makes another than ours."""
    try:
        asked, page = urlsplit(f"//{host}"), urlsplit(origin or "")
        is_same_port = page.port == asked.port
    except ValueError:
        return False
    is_known_name = _is_loopback(asked.hostname) or asked.hostname == listens_on.lower()
    if not is_known_name and _is_loopback(socket.gethostbyname(listens_on)):
        return False  # another site has pointed its own name at this machine: DNS rebinding
    if origin is None:  # a browser sends one with every websocket
        return True
    is_same_machine = page.hostname == asked.hostname or (_is_loopback(page.hostname) and _is_loopback(asked.hostname))
    return is_same_port and is_same_machine


def _is_loopback(name: str | None) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name or "").is_loopback
    except ValueError:
        return False


@contextmanager
def own_pages_only(listens_on: str) -> Iterator[None]:
    """Start viser within it. viser has no hook for requests, so for that moment the call that it makes is wrapped."""
    servers: Any = import_extra("websockets.asyncio.server", "view", "The viewer")
    serve, is_guarded = servers.serve, False

    def guarded_serve(handler: Any, *address: Any, **options: Any) -> Any:
        nonlocal is_guarded
        if not getattr(handler, "__module__", "").startswith("viser."):  # a server of another thread
            return serve(handler, *address, **options)
        serve_files = options["process_request"]

        def answer(connection: Any, request: Any) -> Any:
            if is_own_page(request.headers.get("Origin"), request.headers.get("Host", ""), listens_on):
                return serve_files(connection, request)
            return connection.respond(HTTPStatus.FORBIDDEN, REFUSAL)

        is_guarded = True
        # A logger outside the process's tree, since viser adds a filter to it and never takes that off.
        return serve(handler, *address, **options | {"process_request": answer, "logger": logging.Logger("viewer")})

    servers.serve = guarded_serve
    try:
        yield
    finally:
        servers.serve = serve
    if not is_guarded:
        raise UserError("With this viser, the viewer cannot turn away pages of other sites. Install viser 1.1.")
