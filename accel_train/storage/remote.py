"""The place that --checkpoint.remote names: what lies there, and whose it is."""

import errno
import logging
import shutil
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from accel_train.base.errors import UserError, import_extra
from accel_train.storage import checkpoints as store
from accel_train.storage import layout, own_files
from accel_train.storage.notes import note_path, write_note

log = logging.getLogger(__name__)

FINAL_FILES = (layout.CONFIG, layout.BEST_MODEL, layout.MODEL, layout.RESULTS)
"""In the order of their upload: where the results are, the rest is whole."""
OWNER = "run-id"


def is_denial(error: Exception) -> bool:
    """Unlike an outage, it will not pass."""
    return isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS


class Remote:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        fsspec = import_extra("fsspec", "remote", "--checkpoint.remote")
        try:
            self.fs, self.root = fsspec.core.url_to_fs(self.url, use_listings_cache=False, skip_instance_cache=True)
        except ImportError as error:
            raise UserError(f'--checkpoint.remote {url}: {error}. For S3: pip install "accel-train[remote]"') from None
        except ValueError as error:
            raise UserError(f"--checkpoint.remote {url}: {error}. Give a URL like s3://bucket/run.") from None

    def path(self, step: int, file: str = "") -> str:
        return f"{self.root}/{layout.CHECKPOINTS}/{store.checkpoint_name(step)}/{file}".rstrip("/")

    def note_path(self, step: int) -> str:
        return f"{self.root}/{layout.CHECKPOINTS}/{note_path(Path(store.checkpoint_name(step)))}"

    def make_folder(self, path: str) -> None:
        if not self._is_s3:  # which has no folders, and would create a bucket
            with suppress(PermissionError):  # a key may write files and not folders; if neither, the write says so
                self.fs.makedirs(path, exist_ok=True)

    @property
    def _is_s3(self) -> bool:
        return hasattr(self.fs, "call_s3")

    def require_bucket(self) -> None:
        bucket = self.root.partition("/")[0]
        try:
            with suppress(PermissionError):  # a key for one prefix may not ask
                if self._is_s3:
                    self.fs.call_s3("head_bucket", Bucket=bucket)
        except FileNotFoundError:
            raise UserError(
                f"--checkpoint.remote {self.url}: there is no bucket {bucket!r}. Check its name, or create it first."
            ) from None

    def read(self, name: str) -> bytes:
        """Empty if there is no such file."""
        return self.fs.cat_file(f"{self.root}/{name}") if self.fs.exists(f"{self.root}/{name}") else b""

    def owner(self) -> str | None:
        """The id of the run that mirrors here."""
        return self.read(OWNER).decode(errors="replace").strip() or None

    def set_owner(self, run_id: str) -> None:
        self.make_folder(self.root)
        self.fs.pipe_file(f"{self.root}/{OWNER}", run_id.encode())

    def names_in_use(self) -> list[str]:
        """Of those that a run would write."""
        names = [name for name in FINAL_FILES if self.fs.exists(f"{self.root}/{name}")]
        return [*names, layout.CHECKPOINTS] if self.listing() else names

    def listing(self) -> dict[int, bool]:
        """Each step that has files here, and whether its upload was completed."""
        steps: dict[int, bool] = {}
        for path in self.fs.find(f"{self.root}/{layout.CHECKPOINTS}"):
            folder, _, file = path.rpartition(f"/{layout.CHECKPOINTS}/")[2].partition("/")
            if store.NAME.fullmatch(folder):
                step = store.step_of(folder)
                steps[step] = steps.get(step, False) or file == store.CHECKSUMS
        return steps

    def whole_steps(self) -> list[int]:
        return sorted(step for step, is_whole in self.listing().items() if is_whole)

    def read_manifest(self, step: int) -> bytes:
        return self.fs.cat_file(self.path(step, store.MANIFEST))

    def upload(self, file: BinaryIO, path: str) -> None:
        with self.fs.open(path, "wb") as target:
            shutil.copyfileobj(file, target, 2**22)

    def download(self, step: int, folder: Path) -> bool:
        target = folder / store.checkpoint_name(step)
        with own_files.scratch_folder(target) as partial:
            names = store.parse_checksums(self.fs.cat_file(self.path(step, store.CHECKSUMS)))
            for name in (*names, store.CHECKSUMS):
                if self.fs.exists(self.path(step, name)):
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    self.fs.get_file(self.path(step, name), str(partial / name))
            if damage := store.find_damage(partial):
                log.warning(f"The checkpoint {target.name} at {self.url} is damaged: {damage}. It is set aside.")
                self.set_aside([step])
                return False
            own_files.put_in_place(partial, target)
        if self.fs.exists(self.note_path(step)):
            write_note(target, self.fs.cat_file(self.note_path(step)))
        return True

    def set_aside(self, steps: Iterable[int], names: Iterable[str] = ()) -> None:
        """These checkpoints, and these files beside them."""
        files = [f"{self.root}/{name}" for name in reversed(list(names)) if self.fs.exists(f"{self.root}/{name}")]
        for step in steps:
            files += sorted(self.fs.find(self.path(step)), key=lambda path: not path.endswith(store.CHECKSUMS))
            files += filter(self.fs.exists, [self.note_path(step)])
        folder = f"{self.root}/{layout.SET_ASIDE}/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        moves = {file: folder + file.rpartition(self.root)[2] for file in files}
        for parent in {target.rpartition("/")[0] for target in moves.values()}:
            self.make_folder(parent)
        own_files.set_aside_mirrored(self.fs, moves)

    def remove(self, step: int, files: Iterable[str]) -> None:
        """The checksums go first, so that it no longer counts, and last the manifest, which lists the rest."""
        listed = [name for name in files if name != store.MANIFEST]
        own_files.remove_mirrored(self.fs, self.path(step), [store.CHECKSUMS, *listed, store.MANIFEST])
        folder, _, note = self.note_path(step).rpartition("/")
        own_files.remove_mirrored(self.fs, folder, [note])
