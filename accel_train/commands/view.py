"""`accel-train view RUN`"""

import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import tyro

from accel_train.base.errors import UserError
from accel_train.config.schema import ViewerConfig
from accel_train.storage import layout, weight_sources
from accel_train.storage.run_folder import is_finished, read_record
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
    if read_record(run) and not _stamp(run) and not (run / layout.MODEL).exists():
        print(f"{run} has no checkpoint yet. Waiting for the first; Ctrl-C ends that.", flush=True)
        while not _stamp(run):
            time.sleep(0.5)
    stamp, scene = _stamp(run), load_scene(run, task)
    with closing(Viewer(ViewerConfig(host, port), viewpoints_of(*scene), ())) as viewer, suppress(KeyboardInterrupt):
        viewer.say(_status(run))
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
                        viewer.say(_status(run))


def _status(run: Path) -> str:
    if weight_sources.is_foreign_format(run):
        return run.name
    step = weight_sources.read_info(run).step
    if not read_record(run):
        return f"Step {step}"
    return f"Step {step}, finished" if is_finished(run) else f"Step {step}, the newest checkpoint of an unfinished run"


def _stamp(run: Path) -> list[Path]:
    """Changes when the run has newer weights."""
    patterns = (layout.RESULTS, f"{layout.CHECKPOINTS}/[!.]*", f"{layout.PHASES}/*/{layout.CHECKPOINTS}/[!.]*")
    return sorted(path for pattern in patterns for path in run.glob(pattern) if path.is_dir() or path.parent == run)


def main(arguments: list[str]) -> None:
    tyro.cli(view, args=arguments, prog="accel-train view")
