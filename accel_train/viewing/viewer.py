"""The page in the browser, served by viser. Its threads only note wishes: all rendering is done by who calls `draw`."""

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

from accel_train.base.errors import UserError, import_extra
from accel_train.config.schema import ViewerConfig
from accel_train.media import Viewpoint
from accel_train.viewing.origins import own_pages_only
from accel_train.viewing.scenes import FROM_THE_FRONT

MOVING_SECONDS, STILL_SECONDS = 0.08, 2.0
"""What a picture may take while the camera moves, and once it rests. Its size follows from that."""
RESTS_AFTER = 0.3
LEAST_PIXELS, MOST_PIXELS = 64 * 64, 1280 * 720
Render = Callable[[Viewpoint], Mapping[str, Tensor]]


def import_viser() -> Any:
    return import_extra("viser", "view", "The viewer")


@dataclass
class Shown:
    """The last picture that one browser got."""

    wish: tuple[Any, ...]
    version: object
    is_rough: bool
    at: float


class Viewer:
    def __init__(self, address: ViewerConfig, paths: Mapping[str, Sequence[Viewpoint]], has_controls: bool) -> None:
        self._viser = import_viser()
        _require_address(address)
        with ExitStack() as on_failure:
            with own_pages_only(address.host):
                server = self._viser.ViserServer(address.host, address.port, label="accel-train", verbose=False)
                on_failure.callback(server.stop)
            on_failure.pop_all()
        self._server = server
        self.url = f"http://{address.host}:{server.get_port()}"
        self._shown: dict[int, Shown] = {}
        self._pixels_per_second = LEAST_PIXELS / MOVING_SECONDS
        self._presses: list[str] = []

        server.gui.configure_theme(show_logo=False, show_share_button=False)  # sharing would open a public tunnel
        self._status = server.gui.add_text("Status", "", multiline=True, disabled=True)
        self._layer = server.gui.add_dropdown("Layer", ["colour"])
        self._pause = server.gui.add_checkbox("Pause", False, visible=has_controls)
        for name in ("Save", "Stop") if has_controls else ():
            server.gui.add_button(name).on_click(lambda _, name=name: self._presses.append(name))
        orbit = paths.get("orbit") or paths.get("cameras") or [FROM_THE_FRONT]
        self._look_from(orbit[0], _up_of(orbit))
        if cameras := paths.get("cameras"):
            self._add_cameras(cameras)

    def _look_from(self, start: Viewpoint, up: Tensor) -> None:
        pose, camera = start.T_world_camera, self._server.initial_camera
        self._server.scene.set_up_direction(tuple(up.tolist()))
        camera.position, camera.look_at = pose[:3, 3].tolist(), (pose[:3, 3] + start.distance * pose[:3, 2]).tolist()
        camera.up, camera.fov = up.tolist(), start.fov_y
        camera.near, camera.far = start.distance / 100, start.distance * 100

    def _add_cameras(self, cameras: Sequence[Viewpoint]) -> None:
        scene, switch = self._server.scene, self._server.gui.add_checkbox("Cameras", False)
        parent = scene.add_frame("/cameras", show_axes=False, visible=False)
        switch.on_update(lambda _: setattr(parent, "visible", switch.value))
        for number, camera in enumerate(cameras):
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

    @property
    def is_paused(self) -> bool:
        return bool(self._pause.value)

    def take_presses(self) -> set[str]:
        """The buttons that were pressed since the last call."""
        return {self._presses.pop() for _ in range(len(self._presses))}

    def say(self, status: str) -> None:
        if self._status.value != status:
            self._status.value = status

    def draw(self, render: Render, version: object) -> None:
        """Send a picture to each browser whose camera or layer has changed, or that has seen another `version`."""
        clients = self._server.get_clients()
        self._shown = {number: shown for number, shown in self._shown.items() if number in clients}
        for number, client in clients.items():
            camera, shown = client.camera, self._shown.get(number)
            if not camera.update_timestamp or not camera.image_width * camera.image_height:
                continue
            wish = (*camera.position, *camera.wxyz, camera.fov, camera.aspect, self._layer.value)
            is_moving = shown is None or wish != shown.wish
            if shown and not is_moving:
                is_due = time.monotonic() - shown.at > RESTS_AFTER if shown.is_rough else version != shown.version
                if not is_due:
                    continue
            self._send(client, render, MOVING_SECONDS if is_moving else STILL_SECONDS)
            self._shown[number] = Shown(wish, version, is_moving, time.monotonic())

    def _send(self, client: Any, render: Render, seconds: float) -> None:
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
        if tuple(layers) != tuple(self._layer.options):
            self._layer.options = list(layers)
        client.scene.set_background_image(layers[self._layer.value].numpy(), format="jpeg", jpeg_quality=90)

    def close(self) -> None:
        self._server.flush()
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
