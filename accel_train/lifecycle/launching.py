"""Start a launch: the processes, their signals and their logs, before any folder or data is touched."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate import Accelerator

from accel_train.base.errors import UserError
from accel_train.config.layers import describe_with_hidden
from accel_train.config.privacy import credentials_in
from accel_train.config.schema import Config
from accel_train.config.task_lookup import check_task_class, task_name
from accel_train.config.validation import validate
from accel_train.lifecycle.agreement import require_same_settings, require_shared_folder
from accel_train.reporting.trackers import check_trackers
from accel_train.runtime.accelerator import empty_accelerator, make_accelerator, set_up_torch
from accel_train.runtime.collectives import Peers
from accel_train.runtime.guest import Guest
from accel_train.runtime.logs import Logs
from accel_train.runtime.signals import StopSignals
from accel_train.runtime.threads import threads_for, using_threads
from accel_train.runtime.turns import Turns
from accel_train.runtime.watchdog import Watchdog
from accel_train.storage.run_folder import locked
from accel_train.task import Task


@dataclasses.dataclass(frozen=True)
class Launch:
    config: Config
    """With its folder and precision filled in."""
    folder: Path
    accelerator: Accelerator
    peers: Peers
    turns: Turns
    cleanup: ExitStack

    def lock_folder(self) -> None:
        self.peers.on_main(lambda: self.cleanup.enter_context(locked(self.folder)))
        require_shared_folder(self.folder, self.peers)


def output_folder(task: Task, config: Config) -> Path:
    return (config.out or Path("runs") / task_name(type(task))).expanduser()


@contextmanager
def launch(task: Task, config: Config) -> Iterator[Launch]:
    check_task_class(type(task))
    validate(config)
    check_trackers(config)
    with ExitStack() as cleanup:
        signals = StopSignals()
        cleanup.enter_context(signals.listening())
        guest = cleanup.enter_context(Guest())
        cleanup.enter_context(using_threads(threads_for(config)))
        accelerator = make_accelerator(config, guest)
        cleanup.callback(empty_accelerator, accelerator)
        peers = Peers(config)
        set_up_torch(config, accelerator.device, guest)
        logs = cleanup.enter_context(Logs(config, peers.rank, credentials_in(describe_with_hidden(task, config)[1])))
        watchdog = Watchdog(peers, signals, logs, config.distributed.timeout_minutes)
        cleanup.enter_context(watchdog.watching())
        require_same_settings(task, config, peers)
        now = peers.on_main(lambda: time.strftime("%Y%m%d-%H%M%S"))
        folder = Path(str(output_folder(task, config)).replace("{time}", now))
        if any("\udc80" <= letter <= "\udcff" for letter in str(folder.resolve())):
            raise UserError(
                f"The path of --out, {str(folder.resolve())!a}, is not UTF-8, so safetensors could not read the "
                "checkpoints. Rename that folder, or choose another --out."
            )
        config = dataclasses.replace(config, out=folder, precision=accelerator.mixed_precision)
        if config._call.feedback and not (config._call.phase or config._call.is_trial):
            config._call.feedback.folder = folder
        yield Launch(config, folder, accelerator, peers, Turns(guest, signals, logs, watchdog), cleanup)
