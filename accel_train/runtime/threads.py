"""How many threads a process computes with."""

import os

import psutil
import torch

from accel_train.base import launcher
from accel_train.base.torch_private import set_threads
from accel_train.config.schema import Config


def threads_for(config: Config) -> int:
    """Sums round differently with more threads, so under --distributed.exact-sum their number cannot be a share."""
    return 1 if config.distributed.exact_sum and not launcher.user_chose_threads() else share_of_cores()


def share_of_cores() -> int:
    """This process's share of its machine's cores, unless the user has chosen the number of threads."""
    if launcher.user_chose_threads() or not (launcher.is_launched() or "LOCAL_WORLD_SIZE" in os.environ):
        return torch.get_num_threads()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    if "SLURM_LOCALID" in os.environ and not launcher.is_launched():  # srun has shared them out already
        if "SLURM_CPUS_PER_TASK" in os.environ:
            return min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
        if "," in os.environ.get("SLURM_CPU_BIND_LIST", ""):
            return cores
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class using_threads:
    def __init__(self, count: int) -> None:
        self._count = count

    def __enter__(self) -> None:
        self._before = torch.get_num_threads()
        if self._count != self._before:
            set_threads(self._count)

    def __exit__(self, *_: object) -> None:
        if self._count != self._before:
            set_threads(self._before)
