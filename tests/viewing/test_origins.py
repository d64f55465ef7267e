"""Which pages the viewer answers. Every connection goes to a viewer on loopback: only the headers name other places."""

import http.client
import logging
from contextlib import closing

import pytest
import viser
import websockets.asyncio.server
from launching import free_port

from accel_train import UserError
from accel_train.config.schema import ViewerConfig
from accel_train.viewing.origins import is_own_page, own_pages_only
from accel_train.viewing.viewer import Viewer

WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
    "Sec-WebSocket-Protocol": f"viser-v{viser.__version__}",
}


@pytest.fixture(scope="module")
def viewer():
    with closing(Viewer(ViewerConfig(port=free_port()), {}, ["Save", "Stop"])) as started:
        yield started


def status(viewer, headers):
    with closing(http.client.HTTPConnection(viewer.url.removeprefix("http://"), timeout=30)) as connection:
        connection.request("GET", "/", headers=headers)
        return connection.getresponse().status


@pytest.mark.parametrize(
    ("origin", "host", "expected"),
    [
        ("http://127.0.0.1:8080", "127.0.0.1:8080", 101),
        ("http://localhost:9000", "localhost:9000", 101),  # a tunnel
        ("http://[::1]:9000", "[::1]:9000", 101),
        ("http://localhost:8080", "127.0.0.1:8080", 101),
        ("https://other.invalid", "127.0.0.1:8080", 403),
        ("http://other.invalid:8080", "127.0.0.1:8080", 403),
        ("http://localhost:3000", "localhost:8080", 403),
        ("null", "localhost", 403),
        ("http://other.invalid:8080", "other.invalid:8080", 403),  # DNS rebinding
        ("http://localhost.other.invalid", "localhost.other.invalid", 403),
        ("http://localhost:x", "localhost:x", 403),
    ],
)
def test_websocket_opens_only_for_the_viewers_own_page(viewer, origin, host, expected):
    assert status(viewer, WEBSOCKET | {"Origin": origin, "Host": host}) == expected


def test_page_is_served_only_under_a_loopback_name(viewer):
    assert status(viewer, {}) == 200
    assert status(viewer, {"Host": "other.invalid"}) == 403


def test_on_the_network_any_name_will_do_and_still_no_other_site():
    assert is_own_page("http://node.invalid:8080", "node.invalid:8080", listens_on="0.0.0.0")
    assert not is_own_page("http://other.invalid:8080", "node.invalid:8080", listens_on="0.0.0.0")


def test_viewer_leaves_the_process_as_it_was():
    serve, filters = websockets.asyncio.server.serve, list(logging.getLogger("websockets.server").filters)
    with closing(Viewer(ViewerConfig(port=free_port()), {}, [])) as viewer:
        assert status(viewer, {}) == 200
        assert websockets.asyncio.server.serve is serve
    assert logging.getLogger("websockets.server").filters == filters


def test_server_that_starts_without_the_check_is_refused():
    with pytest.raises(UserError, match="cannot turn away"), own_pages_only("127.0.0.1"):
        pass
