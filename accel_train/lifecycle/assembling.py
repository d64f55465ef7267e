"""From a launch to a `Run`: build the data, and work out what follows from it. Nothing is written."""

import hashlib
import logging
import os
from functools import partial

import torch

from accel_train.base.atomic_files import sha256
from accel_train.base.errors import UserError
from accel_train.base.hazards import warn_of
from accel_train.base.seeding import derive_key, generator_states, seed_generators
from accel_train.config import arithmetic
from accel_train.config.arithmetic import BatchSplit
from accel_train.config.durations import in_steps
from accel_train.config.layers import describe, tasks_defaults
from accel_train.config.schema import Config
from accel_train.config.task_lookup import is_same_task, task_file, warn_of_misspelt_methods
from accel_train.context import Clock, Run, RunState
from accel_train.data.splits import Splits, check_splits
from accel_train.data.train_loader import TrainLoader
from accel_train.lifecycle.agreement import agreed_prints, require_same
from accel_train.lifecycle.launching import Launch
from accel_train.storage import weight_sources
from accel_train.storage.records import Identity
from accel_train.task import Task

log = logging.getLogger(__name__)


def assemble(task: Task, launched: Launch, earlier: Identity | None) -> Run:
    """`earlier` is the identity of the run so far."""
    config, accelerator, peers, phase = launched.config, launched.accelerator, launched.peers, launched.config._phase
    settings = describe(task, config)  # now, before the task's methods can change its fields
    warn_of_misspelt_methods(type(task))
    data = _build_data(task, launched, is_new=earlier is None)
    split = _split(task, config, data, 1 if config.eval_only else peers.count, earlier)  # evaluation runs on any number
    accelerator.gradient_accumulation_steps = split.accumulation
    loader = TrainLoader(task, data, config, split, peers.rank, derive_key(config.seed, phase.name if phase else None))
    if loader.lists and not config.eval_only:
        first_epoch = hashlib.sha256(repr(loader.lists.of_epoch(0)).encode()).digest() if peers.count > 1 else b""
        if len(set(peers.gather(first_epoch))) > 1:
            raise UserError(
                "Data.batch_sampler gives other batches on each process. Let it give all of them, in one order: the "
                "run shares them out. For a DistributedSampler, pass num_replicas=1 and rank=0."
            )

    steps, file = arithmetic.total_steps(config, loader.steps_in), task_file(type(task))
    identity = Identity(
        settings=settings,
        data=data.lengths(),
        total_steps=steps,
        micro_batch_size=split.micro_batch_size,
        task_file=sha256(file) if file else None,
    )
    if loader.lists:
        identity["micro_batches"] = split.micro_batches
    identity["prints"] = agreed_prints(data, loader, accelerator.device, peers, earlier)
    if loader.shards > 1:
        require_same({"--workers": config.workers}, peers, "A stream that shards itself needs the same on all.")
    if config.distributed.exact_sum and accelerator.device.type == "cpu":
        identity["threads"] = torch.get_num_threads()
    resolve = partial(in_steps, total_steps=steps, steps_in=loader.steps_in)
    options = {"lr": resolve(config.optim.lr_schedule, "--optim.warmup")}
    for name, schedule in config.optim.schedules.items():
        option, slash, group = name.partition("/")
        options[option.replace("-", "_") + slash + group] = resolve(schedule, f"--optim.schedules {name}")
    return Run(
        task=task,
        config=config,
        accelerator=accelerator,
        peers=peers,
        turns=launched.turns,
        cleanup=launched.cleanup,
        folder=launched.folder,
        identity=identity,
        data=data,
        loader=loader,
        total_steps=steps,
        option_schedules=options,
        loss_schedules={term: resolve(s, f"--loss-schedules {term}") for term, s in config.loss_schedules.items()},
        clock=Clock(launched.turns.watchdog),
        state=RunState(first_step=phase.first_step, seen_terms=phase.seen_terms) if phase else RunState(),
    )


def _build_data(task: Task, launched: Launch, is_new: bool) -> Splits:
    config, peers = launched.config, launched.peers
    seed_generators(derive_key(config.data_seed, "data"), launched.accelerator.device)
    before = generator_states()
    data = check_splits(task, peers.local_main_first(task.build_data))
    launched.turns.signals.take_back()
    if any(lengths != data.lengths() for lengths in peers.gather(data.lengths())):
        raise UserError("build_data gave sets of different lengths on different processes. Give each the whole data.")
    if is_new and config.init_from and (data.val or data.test) and generator_states() != before:
        _warn_of_other_split(task, config)
    return data


def warn_of_launchers_accumulation(run: Run) -> None:
    asked, split = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1"), run.loader.split
    if asked not in ("1", "auto", str(split.accumulation)):
        log.warning(
            f"The launcher's gradient_accumulation_steps {asked} is not used: this run accumulates "
            f"{split.accumulation}, since --batch-size is the whole batch of a step. For {asked}, add "
            f"--micro-batches {int(asked) * split.processes}; else take it out of the launch config."
        )


def _warn_of_other_split(task: Task, config: Config) -> None:
    assert config.init_from
    source = weight_sources.read_info(config.init_from).config
    seed = source.get("data", {}).get("seed")
    seed = source.get("seed") if seed is None else seed
    if is_same_task(source.get("recipe"), type(task)) and seed != config.data_seed:
        warn_of(
            "overlap",
            f"build_data draws random numbers, and {config.init_from} was trained with the data seed {seed}, not "
            f"{config.data_seed}. If they split the data, those weights have trained on today's validation samples.",
            f"Add --data.seed {seed}.",
        )


def _split(task: Task, config: Config, data: Splits, processes: int, earlier: Identity | None) -> BatchSplit:
    if data.batch_sampler is None:
        size, earlier_size = arithmetic.micro_batch_size_of(config), earlier["micro_batch_size"] if earlier else None
        return arithmetic.split_batch(config.batch_size, size, processes, earlier_size)
    if config.micro_batch_size == "auto":
        raise UserError("--micro-batch-size auto cannot size the batches of the task's batch sampler. Leave it out.")
    defaults = tasks_defaults(task, config)
    for name in ("batch_size", "micro_batch_size"):
        if getattr(config, name) != getattr(defaults, name) and not config._is_trial:
            effect = "sizes evaluation's batches only" if name == "batch_size" else "does nothing"
            log.warning(
                f"--{name.replace('_', '-')} {effect}, since the task has a batch sampler. "
                "--micro-batches says how many of its batches make a step."
            )
    return arithmetic.split_micro_batches(config, processes, earlier.get("micro_batches") if earlier else None)
