"""A mirror of the checkpoints and results on any fsspec file system, under the same rules as the run folder."""

import json
import logging
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from accel_train.base.errors import UserError, shortlist
from accel_train.config.schema import Config
from accel_train.storage import checkpoints as store
from accel_train.storage import layout, own_files
from accel_train.storage.folder_lock import require_not_taken
from accel_train.storage.notes import notes_in
from accel_train.storage.remote import FINAL_FILES, Remote, is_denial
from accel_train.storage.run_folder import read_record, update_record
from accel_train.storage.thinning import Thinning, manifest_of

log = logging.getLogger(__name__)

HURRIED_WAIT_SECONDS = 20.0


def prepare_remote(config: Config, folder: Path, set_aside_after: int | None = None) -> None:
    """Before a launch: bring in a checkpoint that is newer than this disk's, or set the later ones aside.

    `folder` holds the checkpoints.
    """
    if not config.checkpoint.remote:
        return
    remote, local = Remote(config.checkpoint.remote), store.list_checkpoints(folder)
    try:
        remote.require_bucket()
        owner = remote.owner()
        if owner is None and (taken := remote.names_in_use()):
            raise UserError(
                f"--checkpoint.remote {remote.url} is no run's mirror, and a run would overwrite its "
                f"{shortlist(taken)}. Choose a new or empty place."
            )
        # An empty disk takes up whichever run is mirrored there.
        is_empty_disk = not local and set_aside_after in (None, 0)
        if owner not in (None, read_record(folder.parent).get("run_id")) and not is_empty_disk:
            raise UserError(
                f"--checkpoint.remote {remote.url} holds another run than {folder.parent}. Give each its own."
            )
        _require_write_access(remote, owner)
        if set_aside_after is None:
            _fetch_newest(remote, folder, local[::-1])
        else:
            remote.set_aside([step for step in remote.listing() if step > set_aside_after], FINAL_FILES)
        if set_aside_after == 0:  # starting over
            remote.set_owner("")
        elif owner and is_empty_disk:
            update_record(folder.parent, run_id=owner)
    except UserError:
        raise
    except Exception as error:  # each file system has errors of its own
        problem = f"Cannot reach --checkpoint.remote {remote.url} ({type(error).__name__}: {error})."
        if is_denial(error) or not local or set_aside_after is not None:
            raise UserError(
                f"{problem} It may hold this run, so nothing was started. Check the URL and access."
            ) from None
        log.warning(f"{problem} Going on from the checkpoints on this disk.")


def _require_write_access(remote: Remote, owner: str | None) -> None:
    try:
        remote.set_owner(owner or "")
    except OSError as error:
        if not is_denial(error):
            raise
        raise UserError(
            f"--checkpoint.remote {remote.url} cannot be written to ({error}), so nothing was started. "
            "Give credentials that may write there, or another URL."
        ) from None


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


def complete_mirror(config: Config, run_folder: Path) -> None:
    """Upload whatever the mirror lacks of a finished run, or raise."""
    if config.checkpoint.remote:
        mirror = Mirror(config, run_folder / layout.CHECKPOINTS)
        mirror.close(has_results=True)
        mirror.require_results()


class Mirror:
    """Uploads in a thread of its own, so that a slow or absent server never holds up training."""

    def __init__(self, config: Config, folder: Path) -> None:
        assert config.checkpoint.remote
        self._folder, self._thinning = folder, Thinning(config.checkpoint)
        self._remote = Remote(config.checkpoint.remote)
        self._wake = threading.Event()
        self._is_closing = self._has_results = False
        self._failure: str | None = None
        self._notes: dict[int, bytes] = {}
        """As they were uploaded."""
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._starting = threading.Lock()

    def catch_up(self) -> None:
        with self._starting:  # the loop and the thread that writes checkpoints both call this
            if self._thread.ident is None:
                self._thread.start()
        self._wake.set()

    def close(self, has_results: bool) -> None:
        """Without results the launch is stopping, and waits a short while only."""
        self._has_results, self._is_closing = has_results, True
        self.catch_up()
        self._thread.join(None if has_results else HURRIED_WAIT_SECONDS)

    def require_results(self) -> None:
        """After `close`. The disk may be thrown away once the job has ended in success."""
        if self._failure:
            raise UserError(
                f"{self._failure} The run is finished, and its results are in {self._folder.parent} only. "
                "Run the same command to upload them."
            )

    def _work(self) -> None:
        is_last = False
        while not is_last:
            self._wake.wait()
            self._wake.clear()
            is_last = self._is_closing
            try:
                self._mirror(self._remote, with_results=is_last and self._has_results)
            except Exception as error:  # each file system has errors of its own
                problem = f"Could not mirror to {self._remote.url} ({type(error).__name__}: {error})."
                if is_last and self._has_results:
                    self._failure = problem
                else:
                    log.warning(f"{problem} The {'same command' if is_last else 'next checkpoint'} tries again.")

    def _mirror(self, remote: Remote, with_results: bool) -> None:
        require_not_taken(self._folder)
        record = read_record(self._folder.parent)
        remote.require_bucket()
        if (owner := remote.owner()) != record["run_id"]:
            if owner or remote.names_in_use():  # the launch may have been unable to ask
                raise FileExistsError("it holds another run; give each its own")
            remote.set_owner(record["run_id"])
        run_ids, listing = (record["run_id"], record.get("parent_id")), remote.listing()
        whole = [step for step, is_whole in listing.items() if is_whole]
        for path in reversed(store.list_checkpoints(self._folder)):
            if store.step_of(path.name) not in whole:
                self._upload(remote, path, max(whole, default=None), run_ids)
        self._upload_notes(remote)
        if with_results:
            self._upload_results(remote)
        with suppress(PermissionError):  # a key that may not delete leaves more there, and loses nothing
            self._thin_out(remote, run_ids)

    def _thin_out(self, remote: Remote, run_ids: tuple[str | None, ...]) -> None:
        listing = remote.listing()
        whole = [step for step, is_whole in listing.items() if is_whole]
        unneeded = self._thinning.unneeded(whole, remote.read_manifest, lambda _, found: found["run_id"] in run_ids)
        cut_short = {step: manifest_of(step, remote.read_manifest) for step in listing if step not in whole}
        for step, manifest in (unneeded | cut_short).items():
            if manifest and manifest["run_id"] in run_ids:
                remote.remove(step, manifest["files"])

    def _upload(self, remote: Remote, path: Path, earlier: int | None, run_ids: tuple[str | None, ...]) -> None:
        """The manifest goes first, as the record of what follows. It counts once its checksums are there."""
        step = store.step_of(path.name)
        with ExitStack() as stack:
            try:  # all opened first, so that thinning out cannot take a file away in mid-upload
                checksums, manifest = store.read_checksums(path), json.loads((path / store.MANIFEST).read_bytes())
                names = dict.fromkeys([store.MANIFEST, *checksums, store.CHECKSUMS])
                files = {name: stack.enter_context((path / name).open("rb")) for name in names}
            except (FileNotFoundError, ValueError):
                return
            if manifest.get("run_id") not in run_ids:
                return
            if manifest_of(step, remote.read_manifest).get("run_id", "") not in run_ids:
                remote.set_aside([step])
            for folder in {remote.path(step, name).rpartition("/")[0] for name in files}:
                remote.make_folder(folder)
            there = store.parse_checksums(remote.fs.cat_file(remote.path(earlier, store.CHECKSUMS))) if earlier else {}
            for name, file in files.items():
                if earlier and store.HISTORY_PART.fullmatch(name) and there.get(name) == checksums[name]:
                    own_files.copy_mirrored(remote.fs, remote.path(earlier, name), remote.path(step, name))
                    continue
                remote.upload(file, remote.path(step, name))

    def _upload_notes(self, remote: Remote) -> None:
        whole, earlier, self._notes = remote.whole_steps(), self._notes, {}
        for step, path in notes_in(self._folder).items():
            with suppress(FileNotFoundError):  # thinned out meanwhile
                content = path.read_bytes()
                if step in whole:
                    if content != earlier.get(step):
                        remote.fs.pipe_file(remote.note_path(step), content)
                    self._notes[step] = content

    def _upload_results(self, remote: Remote) -> None:
        """Nothing is overwritten: the mirror may have the only copy of an earlier end of this run."""
        folder = self._folder.parent
        names = [name for name in FINAL_FILES if (folder / name).exists()]
        if (
            set(names) <= set(remote.names_in_use())
            and remote.read(layout.RESULTS) == (folder / layout.RESULTS).read_bytes()
        ):
            return
        remote.set_aside([], FINAL_FILES)
        for name in names:
            with (folder / name).open("rb") as file:
                remote.upload(file, f"{remote.root}/{name}")
