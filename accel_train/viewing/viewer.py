"""The page in the browser, served by viser. Its threads only note wishes: all rendering is done by who calls `draw`."""

import html
import logging
import math
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.base.errors import ONCE, UserError, import_extra
from accel_train.config.privacy import without_credentials
from accel_train.config.schema import ViewerConfig
from accel_train.media import Viewpoint
from accel_train.viewing.origins import own_pages_only
from accel_train.viewing.scenes import FROM_THE_FRONT, framed

log = logging.getLogger(__name__)

MOVING_SECONDS, STILL_SECONDS = 0.08, 2.0
"""What a picture may take while the camera moves, and once it rests. Its size follows from that."""
RESTS_AFTER, SECONDS_TO_DELIVER = 0.3, 1.0
LEAST_PIXELS, MOST_PIXELS = 64 * 64, 1280 * 720
Render = Callable[[Viewpoint], Mapping[str, Tensor]]


def import_viser() -> Any:
    return import_extra("viser", "view", "The viewer")


@dataclass
class Tab:
    """One browser tab: its own controls, and the last picture that it got."""

    layer: Any
    cameras: Any
    """Its checkbox."""
    frustums: Any = None
    aspect: float | None = None
    wish: tuple[Any, ...] | None = None
    version: object = None
    is_rough: bool = False
    drawn_at: float = 0.0


class Viewer:
    def __init__(self, address: ViewerConfig, paths: Mapping[str, Sequence[Viewpoint]], buttons: Sequence[str]) -> None:
        self._viser = import_viser()
        _require_address(address)
        with ExitStack() as on_failure:
            with own_pages_only(address.host):
                server = self._viser.ViserServer(address.host, address.port, label="accel-train", verbose=False)
                on_failure.callback(server.stop)
            on_failure.pop_all()
        self._server = server
        self.url = f"http://{address.host}:{server.get_port()}"
        self._tabs: dict[int, Tab] = {}
        self._said = self._trouble = ""
        self._pixels_per_second = LEAST_PIXELS / MOVING_SECONDS
        self._presses: list[str] = []

        server.gui.configure_theme(show_logo=False, show_share_button=False)  # sharing would open a public tunnel
        self._status = server.gui.add_html("")
        self._pause = server.gui.add_checkbox("Pause", False, visible=bool(buttons))
        self._buttons = [server.gui.add_button(name) for name in buttons]
        for button in self._buttons:
            button.on_click(lambda _, name=button.label: self._presses.append(name))
        orbit = paths.get("orbit") or paths.get("cameras") or [FROM_THE_FRONT]
        self._start, self._cameras = orbit[0], paths.get("cameras") or ()
        self._look_from(orbit[0], _up_of(orbit))

    def _look_from(self, start: Viewpoint, up: Tensor) -> None:
        pose, camera = start.T_world_camera, self._server.initial_camera
        self._server.scene.set_up_direction(tuple(up.tolist()))
        camera.position, camera.look_at = pose[:3, 3].tolist(), (pose[:3, 3] + start.distance * pose[:3, 2]).tolist()
        camera.up, camera.fov = up.tolist(), start.fov_y
        camera.near, camera.far = start.distance / 100, start.distance * 100

    def _add_frustums(self, scene: Any) -> Any:
        parent = scene.add_frame("/cameras", show_axes=False)
        for number, camera in enumerate(self._cameras):
            pose = camera.T_world_camera.double().numpy()
            scene.add_camera_frustum(
                f"/cameras/{number}",
                fov=camera.fov_y,
                aspect=camera.width / camera.height,
                scale=camera.distance / 30,
                color=(255, 120, 0),
                wxyz=self._viser.transforms.SO3.from_matrix(pose[:3, :3]).wxyz,
                position=pose[:3, 3],
            )
        return parent

    @property
    def is_paused(self) -> bool:
        """A pause ends with the last tab, since nobody could end it then."""
        if self._pause.value and not self._server.get_clients():
            self._pause.value = False
        return bool(self._pause.value)

    def take_presses(self) -> set[str]:
        """The buttons that were pressed since the last call."""
        return {self._presses.pop() for _ in range(len(self._presses))}

    def say(self, status: str) -> None:
        self._said = status
        lines = "<br>".join(map(html.escape, f"{status}\n{self._trouble}".strip().splitlines()))
        content = (
            f'<div role="status" style="padding: 0 .8em .6em; font-size: .85em; overflow-wrap: anywhere">{lines}</div>'
        )
        if self._status.content != content:
            self._status.content = content

    def say_goodbye(self, status: str) -> None:
        """The page keeps these words and its last picture once the server has gone."""
        self.say(status)
        for control in (self._pause, *self._buttons):
            control.visible = False

    def draw(self, render: Render, version: object, is_last: bool = False) -> None:
        """Send a picture to each tab whose camera or layer has changed, or that has seen another `version`."""
        clients = self._server.get_clients()
        self._tabs = {number: tab for number, tab in self._tabs.items() if number in clients}
        for number, client in clients.items():
            camera = client.camera
            if not camera.update_timestamp or not camera.image_width * camera.image_height:
                continue
            if number not in self._tabs:
                layer = client.gui.add_dropdown("Layer", ["colour"])
                self._tabs[number] = Tab(layer, client.gui.add_checkbox("Cameras", False, visible=bool(self._cameras)))
            tab = self._tabs[number]
            self._arrange(client, tab)
            wish = (*camera.position, *camera.wxyz, camera.fov, camera.aspect, tab.layer.value)
            is_moving = wish != tab.wish and not is_last
            is_due = time.monotonic() - tab.drawn_at > RESTS_AFTER if tab.is_rough else version != tab.version
            if is_moving or is_due or is_last:
                self._try_to_send(client, tab, render, MOVING_SECONDS if is_moving else STILL_SECONDS)
                tab.wish, tab.version, tab.is_rough, tab.drawn_at = wish, version, is_moving, time.monotonic()

    def _arrange(self, client: Any, tab: Tab) -> None:
        camera = client.camera
        if tab.aspect != camera.aspect:
            tab.aspect = camera.aspect
            camera.fov = framed(self._start, camera.image_width, camera.image_height).fov_y
        if tab.cameras.value and tab.frustums is None:
            tab.frustums = self._add_frustums(client.scene)
        if tab.frustums is not None:
            tab.frustums.visible = tab.cameras.value

    def _try_to_send(self, client: Any, tab: Tab, render: Render, seconds: float) -> None:
        try:
            self._send(client, tab, render, seconds)
            self._trouble = ""
        except Exception as error:  # a picture is not worth the run
            trouble = f"Rendering failed: {type(error).__name__}: {without_credentials(str(error))[:300]}"
            if not self._trouble:
                log.warning(trouble, exc_info=True, extra=ONCE)
            self._trouble = trouble
        self.say(self._said)

    def _send(self, client: Any, tab: Tab, render: Render, seconds: float) -> None:
        camera = client.camera
        pixels = min(MOST_PIXELS, camera.image_width * camera.image_height, self._pixels_per_second * seconds)
        height = math.ceil(math.sqrt(max(LEAST_PIXELS, pixels) / camera.aspect))
        pose = np.eye(4, dtype=np.float32)
        pose[:3, :3], pose[:3, 3] = self._viser.transforms.SO3(camera.wxyz).as_matrix(), camera.position
        distance = float(np.linalg.norm(camera.look_at - camera.position))
        viewpoint = Viewpoint(torch.from_numpy(pose), math.ceil(height * camera.aspect), height, camera.fov, distance)
        began = time.perf_counter()
        layers = render(viewpoint)
        self._pixels_per_second = viewpoint.width * height / (time.perf_counter() - began)
        if tuple(layers) != tuple(tab.layer.options):
            tab.layer.options = list(layers)
        client.scene.set_background_image(layers[tab.layer.value].numpy(), format="jpeg", jpeg_quality=90)

    def close(self) -> None:
        self._server.flush()
        if self._server.get_clients():
            time.sleep(SECONDS_TO_DELIVER)
        self._server.stop()


def _require_address(address: ViewerConfig) -> None:
    """viser would try one port after another for ever."""
    try:
        socket.create_server((address.host, 0)).close()
    except OSError as error:
        raise UserError(
            f"The viewer cannot listen on {address.host} ({error}). Give an address of this machine."
        ) from None
    if not 0 < address.port < 2**16:
        raise UserError(f"The viewer's port must be from 1 to 65535, not {address.port}.")


def _up_of(path: Sequence[Viewpoint]) -> Tensor:
    """The mean of the cameras' own, made square to their right axes, which are level."""
    poses = torch.stack([viewpoint.T_world_camera[:3, :3].double() for viewpoint in path])
    rights = poses[:, :, 0]
    up = torch.linalg.solve(rights.T @ rights / len(path) + 1e-4 * torch.eye(3), -poses[:, :, 1].mean(0))
    return up / up.norm()
