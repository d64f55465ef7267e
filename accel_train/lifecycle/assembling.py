"""From a launch to a `Run`: build the data, and work out what follows from it. Nothing is written."""

import dataclasses
import hashlib
import logging
import os
from functools import partial

import torch

from accel_train.base.errors import UserError
from accel_train.base.files import sha256
from accel_train.base.hazards import FIRST_RULES, RULES, Hazard, refuse
from accel_train.base.refused_pairs import RefusedPair
from accel_train.base.seeding import derive_key, generator_states, seed_generators
from accel_train.config import arithmetic
from accel_train.config.arithmetic import BatchSplit, in_steps
from accel_train.config.layers import describe_with_hidden, tasks_defaults
from accel_train.config.schema import Config
from accel_train.config.task_lookup import is_same_task, task_file
from accel_train.context import Run, RunState
from accel_train.data.batch_lists import as_text
from accel_train.data.contents import contents_of, describe_platform
from accel_train.data.splits import Splits, check_splits
from accel_train.data.stream_readers import compare_readers
from accel_train.data.train_loader import TrainLoader
from accel_train.lifecycle.agreement import agreed_fingerprints, require_same
from accel_train.lifecycle.launching import Launch
from accel_train.lifecycle.provenance import code_of, hashes_for, start_of
from accel_train.lifecycle.resuming import Origin
from accel_train.runtime.clock import Clock
from accel_train.storage import weight_sources
from accel_train.storage.records import Identity
from accel_train.storage.weights import WeightsInfo
from accel_train.task import Data, Task

log = logging.getLogger(__name__)


def assemble(task: Task, launched: Launch, origin: Origin, given: Data | None = None) -> Run:
    """`given` stands in for what `build_data` would give."""
    config, accelerator, peers, phase = (
        launched.config,
        launched.accelerator,
        launched.peers,
        launched.config._call.phase,
    )
    earlier = origin.identity
    settings, hidden = describe_with_hidden(task, config)  # now, before the task's methods can change its fields
    code, hashes, start = peers.on_main(lambda: (code_of(task), hashes_for(hidden, earlier), start_of(config)))
    source = weight_sources.read_info(config.init_from) if config.init_from and not earlier else WeightsInfo()
    inherited_seed = earlier.get("inherited_seed") if earlier else _seed_to_inherit(config, source, origin.rules)
    if inherited_seed is not None and config.data.seed is None:
        config = dataclasses.replace(config, data=dataclasses.replace(config.data, seed=inherited_seed))
    keeps_info = config.init_strict and is_same_task(source.config.get("recipe"), type(task))
    object.__setattr__(task, "data_info", source.data_info if keeps_info else origin.data_info)
    object.__setattr__(task, "has_stored_weights", bool(keeps_info or earlier))
    if given is None:
        data = _build_data(task, config, launched, source, origin.rules)
    else:
        data = check_splits(task, given, launched.turns.logs.credentials)
    split = _split(task, config, data, 1 if config.eval_only else peers.count, origin)  # evaluation runs on any number
    accelerator.gradient_accumulation_steps = split.accumulation
    key = derive_key(config.seed, phase.name if phase else None)
    loader = TrainLoader(task, data, config, split, peers.rank, key, origin.rules)
    if loader.lists and not config.eval_only:
        first_epoch = hashlib.sha256(as_text(loader.lists.of_epoch(0)).encode()).digest() if peers.count > 1 else b""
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
        rules=origin.rules,
        code=code,
        hidden=hashes,
        start=start,
        contents=peers.on_main(lambda: contents_of(data)),  # before a sample is read, which may fill a cache
        platform=describe_platform(accelerator.device),
    )
    if inherited_seed is not None:
        identity["inherited_seed"] = inherited_seed
    if loader.lists:
        identity["micro_batches"] = split.micro_batches
    identity["prints"] = agreed_fingerprints(data, loader, accelerator.device, peers, earlier)
    for entry, value in data.info.items():  # what the weights have is no change, whatever the data gave at first
        name = f"Data.info[{entry!r}]"
        if earlier and name in earlier.get("prints", {}) and origin.data_info.get(entry) == value:
            identity["prints"][name] = earlier["prints"][name]
    read = data.val | data.test | (data.to_predict(task) if config.eval_only else data.train)
    compare_readers(data, loader, peers, read, RULES if config.eval_only else origin.rules)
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


def _seed_to_inherit(config: Config, source: WeightsInfo, rules: int) -> int | None:
    """Stored weights bring their split along, or they would be validated on samples that they have trained on."""
    is_inherited = rules > FIRST_RULES or config.eval_only
    return source.data_seed if is_inherited and config.data.seed is None and source.data_seed != config.seed else None


def _build_data(task: Task, config: Config, launched: Launch, source: WeightsInfo, rules: int) -> Splits:
    peers = launched.peers
    seed_generators(derive_key(config.data_seed, "data"), launched.accelerator.device)
    before = generator_states()
    data = check_splits(task, peers.local_main_first(task.build_data), launched.turns.logs.credentials)
    launched.turns.signals.take_back()
    if any(lengths != data.lengths() for lengths in peers.gather(data.lengths())):
        raise UserError("build_data gave sets of different lengths on different processes. Give each the whole data.")
    has_drawn = any(peers.gather(generator_states() != before))
    is_kin = any(is_same_task(source.config.get("recipe"), cls) for cls in type(task).__mro__)
    if has_drawn and is_kin and source.data_seed != config.data_seed and (data.val or data.test):
        hazard = Hazard(
            "overlap",
            f"build_data draws random numbers, and {config.init_from} was trained with the data seed "
            f"{source.data_seed}, not {config.data_seed}. If they split the data, those weights have trained on "
            "today's validation samples.",
            f"Give --data.seed {source.data_seed} or, if this is other data, --accept-changes.",
        )
        if not config.accept_changes:
            refuse(RULES if config.eval_only else rules, hazard)
    return data


def refuse_launchers_accumulation(run: Run) -> None:
    asked, split = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1"), run.loader.split
    if asked not in ("1", "auto", str(split.accumulation)):
        hazard = Hazard(
            "settings",
            f"The launcher's gradient_accumulation_steps {asked} is not used: this run accumulates "
            f"{split.accumulation}, since --batch-size is the whole batch of a step.",
            f"For {asked}, add --micro-batches {int(asked) * split.processes}; else take it out of the launch config.",
        )
        refuse(run.rules, hazard)


def _split(task: Task, config: Config, data: Splits, processes: int, origin: Origin) -> BatchSplit:
    earlier = origin.identity
    if data.batch_sampler is None:
        size, earlier_size = arithmetic.micro_batch_size_of(config), earlier["micro_batch_size"] if earlier else None
        return arithmetic.split_batch(config.batch_size, size, processes, earlier_size)
    if config.micro_batch_size == "auto":
        raise RefusedPair("sampler sized by auto")
    defaults, fix = tasks_defaults(task, config), "--micro-batches says how many of its batches make a step."
    if not (config._call.is_trial or config.eval_only):
        if config.micro_batch_size != defaults.micro_batch_size:
            text = "--micro-batch-size does nothing, since the task has a batch sampler."
            refuse(origin.rules, Hazard("settings", text, f"Leave it out: {fix}"))
        if config.batch_size != defaults.batch_size:
            log.warning(f"--batch-size sizes evaluation's batches only, since the task has a batch sampler. {fix}")
    return arithmetic.split_micro_batches(config, processes, earlier.get("micro_batches") if earlier else None)
