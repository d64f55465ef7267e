"""`accel-train view RUN`"""

import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import tyro

from accel_train.base.errors import UserError
from accel_train.config.schema import ViewerConfig
from accel_train.storage import layout, weight_sources
from accel_train.viewing.scenes import load_scene, render_layers, viewpoints_of
from accel_train.viewing.viewer import Viewer, import_viser


def view(run: Path, /, task: str | None = None, host: str = ViewerConfig.host, port: int = ViewerConfig.port) -> None:
    """Look around a run's scene in the browser. For a run that still trains, it follows the checkpoints.

    Args:
        run: A run folder, a checkpoint, a weights file, or a PLY of splats.
        task: For a task of your own: file.py:Class.
        host: The address to listen on. With 0.0.0.0, anyone on the network can look.
        port: The port, or the next free one.
    """
    import_viser()
    stamp, scene = _stamp(run), load_scene(run, task)
    with closing(Viewer(ViewerConfig(host, port), viewpoints_of(*scene), False)) as viewer, suppress(KeyboardInterrupt):
        viewer.say(f"Step {weight_sources.read_info(run).step}")
        print(f"The viewer is at {viewer.url}. Ctrl-C ends it.", flush=True)
        next_look = 0.0
        while True:
            viewer.draw(partial(render_layers, *scene), stamp)
            time.sleep(0.02)
            if time.monotonic() > next_look:
                next_look = time.monotonic() + 1
                with suppress(UserError, OSError):  # the run has just replaced what was being read
                    if (newest := _stamp(run)) != stamp:
                        stamp, scene = newest, load_scene(run, task)
                        viewer.say(f"Step {weight_sources.read_info(run).step}")


def _stamp(run: Path) -> list[Path]:
    """Changes when the run has newer weights."""
    patterns = (layout.RESULTS, f"{layout.CHECKPOINTS}/[!.]*", f"{layout.PHASES}/*/{layout.CHECKPOINTS}/[!.]*")
    return sorted(path for pattern in patterns for path in run.glob(pattern))


def main(arguments: list[str]) -> None:
    tyro.cli(view, args=arguments, prog="accel-train view")
