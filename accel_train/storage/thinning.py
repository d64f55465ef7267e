"""Which of a run's checkpoints are no longer needed, on the disk or on the mirror."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from accel_train.config.schema import CheckpointConfig
from accel_train.storage import checkpoints as store
from accel_train.storage import own_files
from accel_train.storage.notes import is_note, notes_in

Manifest = dict[str, Any]


class Thinning:
    """Keeps the newest, the best, and those that any launch has kept for good. Other runs' are never touched."""

    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config
        self._lasting: set[int] = set()
        """Their manifests are read once, since a long run has many."""

    def unneeded(
        self, steps: Iterable[int], read: Callable[[int], bytes], is_own: Callable[[int, Manifest], bool]
    ) -> dict[int, Manifest]:
        """`read` gives the `state.json` of a step."""
        steps = sorted(steps)
        newest = steps[-self._config.keep :]
        manifests = {step: manifest_of(step, read) for step in steps if step in newest or step not in self._lasting}
        # The best as each of the newest saw it, since a resume may fall back on any.
        needed = {*newest, *(manifests[step]["state"].get("best_step") for step in newest if manifests[step])}
        intervals, unneeded = {self._config.keep_every}, {}
        for step, manifest in reversed(manifests.items()):
            if not manifest or not is_own(step, manifest):
                continue
            intervals.add(manifest["identity"]["settings"]["checkpoint"]["keep_every"])
            state = manifest["state"]
            if state.get("kept_step") == state["step"] or any(n and state["step"] % n == 0 for n in intervals):
                self._lasting.add(step)
            elif step not in needed:
                unneeded[step] = manifest
        return unneeded

    def thin_out(self, folder: Path, run_id: str) -> None:
        """`folder` holds the checkpoints."""
        paths = {store.step_of(path.name): path for path in store.list_checkpoints(folder)}

        def is_own(step: int, manifest: Manifest) -> bool:
            name = f"{folder.name}/{paths[step].name}"
            return manifest["run_id"] == run_id or name in own_files.recorded(folder.parent)  # copied by --resume

        try:
            unneeded = self.unneeded(paths, lambda step: (paths[step] / store.MANIFEST).read_bytes(), is_own)
        except OSError:  # the best one is not known now, so all stay until the next time
            return
        for step, manifest in unneeded.items():
            if not paths[step].is_symlink():
                own_files.remove_checkpoint(paths[step], [*manifest["files"], store.CHECKSUMS])
        for step, note in notes_in(folder).items():  # the newest may be of a checkpoint that is still being written
            if step < max(paths, default=0) and (step in unneeded or step not in paths):
                own_files.remove_marked(note, is_note)


def manifest_of(step: int, read: Callable[[int], bytes]) -> Manifest:
    """Empty for what is damaged or no checkpoint: it stays, and a resume will name it."""
    try:
        manifest = json.loads(read(step))
    except (FileNotFoundError, ValueError):
        return {}
    is_whole = isinstance(manifest, dict) and manifest.keys() >= {"run_id", "identity", "state", "files"}
    return manifest if is_whole else {}
