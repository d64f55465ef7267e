"""A mirror of the checkpoints on any fsspec file system. There a checkpoint counts once its checksums are there."""

import json
import logging
import shutil
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from accel_train.base.atomic_files import scratch_folder
from accel_train.base.errors import UserError, import_extra
from accel_train.config.schema import Config
from accel_train.storage import checkpoints as store
from accel_train.storage import layout
from accel_train.storage.run_folder import read_record, update_record

log = logging.getLogger(__name__)

FINAL_FILES = (layout.CONFIG, layout.BEST_MODEL, layout.MODEL, layout.RESULTS)
OWNER = "run-id"
HURRIED_WAIT_SECONDS = 20.0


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

    def is_anothers(self, run_id: str | None) -> bool:
        return self.owner() not in (None, run_id)

    def owner(self) -> str | None:
        """The id of the run that mirrors here."""
        return self.fs.cat_file(f"{self.root}/{OWNER}").decode() if self.fs.exists(f"{self.root}/{OWNER}") else None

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

    def manifest(self, step: int) -> dict[str, Any]:
        try:
            return json.loads(self.fs.cat_file(self.path(step, store.MANIFEST)))
        except (ValueError, FileNotFoundError):
            return {}

    def download(self, step: int, folder: Path) -> bool:
        target = folder / store.checkpoint_name(step)
        with scratch_folder(target) as partial:
            names = store.parse_checksums(self.fs.cat_file(self.path(step, store.CHECKSUMS)))
            for name in (*names, store.CHECKSUMS):
                if self.fs.exists(self.path(step, name)):
                    (partial / name).parent.mkdir(parents=True, exist_ok=True)
                    self.fs.get_file(self.path(step, name), str(partial / name))
            if damage := store.find_damage(partial):
                log.warning(f"The checkpoint {target.name} at {self.url} is damaged: {damage}. It is set aside.")
                self.set_aside([step])
                return False
            partial.rename(target)
        return True

    def set_aside(self, steps: list[int]) -> None:
        stamp = time.strftime("%Y%m%d-%H%M%S")
        for step in steps:
            for path in sorted(self.fs.find(self.path(step)), key=lambda path: not path.endswith(store.CHECKSUMS)):
                inside = path.rpartition(f"/{layout.CHECKPOINTS}/")[2]
                target = f"{self.root}/{layout.SET_ASIDE}/{stamp}/{inside}"
                self.make_folder(target.rpartition("/")[0])
                self.fs.mv(path, target)
            if self.fs.exists(self.path(step)):  # where folders are real
                self.fs.rm(self.path(step), recursive=True)


def prepare_remote(config: Config, folder: Path, set_aside_after: int | None = None) -> None:
    """Before a launch: bring in a checkpoint that is newer than this disk's, or set the later ones aside."""
    if not config.checkpoint.remote:
        return
    remote = Remote(config.checkpoint.remote)
    local = store.list_checkpoints(folder)
    try:
        remote.require_bucket()
        is_new = not local and set_aside_after is None
        if not (is_new or set_aside_after == 0) and remote.is_anothers(read_record(folder.parent).get("run_id")):
            raise UserError(
                f"--checkpoint.remote {remote.url} holds another run than {folder.parent}. Give each its own."
            )
        if set_aside_after is None:
            _fetch_newest(remote, folder, local[::-1])
        else:
            remote.set_aside([step for step in remote.listing() if step > set_aside_after])
        if (owner := remote.owner()) and is_new:
            update_record(folder.parent, run_id=owner)
        elif owner and set_aside_after == 0:  # starting over
            remote.fs.rm_file(f"{remote.root}/{OWNER}")
    except UserError:
        raise
    except Exception as error:  # each file system has errors of its own
        problem = f"Cannot reach --checkpoint.remote {remote.url} ({type(error).__name__}: {error})."
        if not local or set_aside_after is not None:
            raise UserError(
                f"{problem} It may hold this run, so nothing was started. Check the URL and access."
            ) from None
        log.warning(f"{problem} Going on from the checkpoints on this disk.")


def _fetch_newest(remote: Remote, folder: Path, newest_first: list[Path]) -> None:
    steps = remote.whole_steps()
    if not steps:
        return
    own = next((path for path in newest_first if not store.find_damage(path)), None)
    for step in reversed(steps):
        if own and step <= store.step_of(own.name):
            return
        target = folder / store.checkpoint_name(step)
        if target.exists():
            store.set_damaged_aside(target, str(store.find_damage(target)))
        if remote.download(step, folder):
            best = store.read_manifest(target)["state"]["best_step"]
            if best in steps and not (folder / store.checkpoint_name(best)).exists():
                remote.download(best, folder)
            log.info(f"Fetched {target.name} from {remote.url}")
            return
    if not own:
        raise UserError(f"Every checkpoint at {remote.url} is damaged. Add --fresh to start over.")


class Mirror:
    """Uploads in a thread of its own, so that a slow or absent server never holds up training."""

    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        self._config, self._folder, self._first_step = config.checkpoint, folder, first_step
        self._remote = Remote(config.checkpoint.remote) if config.checkpoint.remote else None
        self._wake = threading.Event()
        self._is_closing = self._has_results = False
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)

    def catch_up(self) -> None:
        if self._remote and self._thread.ident is None:
            self._thread.start()
        self._wake.set()

    def close(self, is_in_a_hurry: bool) -> None:
        if self._remote:
            self._has_results, self._is_closing = not is_in_a_hurry, True
            self.catch_up()
            self._thread.join(HURRIED_WAIT_SECONDS if is_in_a_hurry else None)

    def _work(self) -> None:
        assert self._remote
        is_last = False
        while not is_last:
            self._wake.wait()
            self._wake.clear()
            is_last = self._is_closing
            try:
                self._mirror(self._remote)
            except Exception as error:  # each file system has errors of its own
                again = "The same command tries again." if is_last else "The next checkpoint tries again."
                log.warning(f"Could not mirror to {self._remote.url} ({type(error).__name__}: {error}). {again}")

    def _mirror(self, remote: Remote) -> None:
        run_id = read_record(self._folder.parent)["run_id"]
        remote.require_bucket()
        if remote.is_anothers(run_id):  # the launch may have been unable to ask
            raise FileExistsError("it holds another run; give each its own")
        remote.make_folder(remote.root)
        remote.fs.pipe_file(f"{remote.root}/{OWNER}", run_id.encode())
        whole = remote.whole_steps()
        for path in reversed(store.list_checkpoints(self._folder)):
            if store.step_of(path.name) not in whole:
                self._upload(remote, path, max(whole, default=None))
        listing = remote.listing()
        whole = sorted(step for step, is_whole in listing.items() if is_whole)
        best_of = {s: remote.manifest(s).get("state", {}).get("best_step") for s in whole[-self._config.keep :]}
        for step in listing.keys() - store.steps_to_keep(whole, best_of, self._config, self._first_step):
            if listing[step]:
                remote.fs.rm_file(remote.path(step, store.CHECKSUMS))
            remote.fs.rm(remote.path(step), recursive=True)
        for name in FINAL_FILES if self._has_results else ():
            if (self._folder.parent / name).exists():
                remote.fs.put_file(str(self._folder.parent / name), f"{remote.root}/{name}")

    def _upload(self, remote: Remote, path: Path, earlier: int | None) -> None:
        step = store.step_of(path.name)
        with ExitStack() as stack:
            try:  # all opened first, so that thinning out cannot take a file away in mid-upload
                checksums = store.read_checksums(path)
                names = [*checksums, store.CHECKSUMS]
                files = {name: stack.enter_context((path / name).open("rb")) for name in names}
            except FileNotFoundError:
                return
            for folder in {remote.path(step, name).rpartition("/")[0] for name in files}:
                remote.make_folder(folder)
            there = store.parse_checksums(remote.fs.cat_file(remote.path(earlier, store.CHECKSUMS))) if earlier else {}
            for name, file in files.items():
                if earlier and store.HISTORY_PART.fullmatch(name) and there.get(name) == checksums[name]:
                    remote.fs.cp_file(remote.path(earlier, name), remote.path(step, name))  # within the server
                    continue
                with remote.fs.open(remote.path(step, name), "wb") as target:
                    shutil.copyfileobj(file, target, 2**22)
