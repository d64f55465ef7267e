"""Build the task's model, start it from stored weights, and freeze parts of it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.name_globs import named_parameters, plain_name, select
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.config.task_lookup import is_same_task
from accel_train.context import Run
from accel_train.model.activation_checkpointing import recompute_activations
from accel_train.model.left_out import LeftOut
from accel_train.model.meta_device import Initialiser, allocate, meta_names
from accel_train.model.modes import modes_by_name, start_training
from accel_train.model.objective import Objective
from accel_train.model.replicas import take_first_process_weights
from accel_train.model.snapshots import restore_model
from accel_train.model.statistics import statistics_in
from accel_train.model.weight_loading import call_build_model, init_from, names_given, tensors_by_name
from accel_train.optim.param_groups import sort_into_groups
from accel_train.runtime import fsdp
from accel_train.runtime.shards import is_sharded
from accel_train.storage import weight_sources
from accel_train.storage.run_folder import add_notice
from accel_train.storage.weights import model_tensors
from accel_train.task import Task

log = logging.getLogger(__name__)


def build_model(run: Run) -> nn.Module:
    """Return the task's model on the device, in training mode, with the weights of the checkpoint or of --init-from."""
    task, config, checkpoint, device, built = run.task, run.config, run.checkpoint, run.accelerator.device, run.built
    seed_generators(config.seed, device)  # the plain seed: the weights are those of torch.manual_seed(seed)
    model = call_build_model(task, _data_info(run))
    model_tensors(model)  # which refuses what could not be saved
    run.peers.wait()  # a download may take longer than a collective waits
    built.shapes = {name: list(tensor.shape) for name, tensor in tensors_by_name(model).items()}
    _freeze_and_set_modes(run, model)
    is_sharded_now = fsdp.wants_sharding(config, run.accelerator) or any(map(is_sharded, model.parameters()))
    if is_sharded_now:
        fsdp.refuse_what_cannot_be_sharded(config, run.accelerator, model)
    source = config.init_from if checkpoint is None or checkpoint.info.left_out else None
    if is_sharded_now and (checkpoint is None or checkpoint.info.left_out):
        take_first_process_weights(run, model)
    initialiser = Initialiser(model, _names_stored(run, model, source)) if meta_names(model) else None

    if config.distributed.sync_batch_norm and run.peers.count > 1:
        if device.type == "cpu":
            raise UserError("--distributed.sync-batch-norm needs GPUs: torch has none for CPU processes. Leave it out.")
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    _make_gradients_dense(model)
    _check_later_phases(run, model)
    recompute_activations(model, config.recompute)
    built.trainable = {name: p.requires_grad for name, p in named_parameters(model).items()}
    built.modes = modes_by_name(model)

    # Sharded first, so that each process reads only its own part; unless stored weights decide the shapes.
    has_grown = (checkpoint and checkpoint.info.resized) or (source and weight_sources.read_info(source).resized)
    if is_sharded_now and not has_grown:
        _shard(run, model)
    if initialiser:
        allocate(model, device)
        initialiser.fill(model, config.seed)
    if source:
        init_from(task, model, source, config.init_strict)
    if checkpoint:
        restore_model(run, model, checkpoint)
    if is_sharded_now and has_grown:
        _shard(run, model)
    if built.sharded_root:
        fsdp.initialise(built.sharded_root)
    else:
        model.to(device)

    trainable_now = [name for name, p in named_parameters(model).items() if p.requires_grad or built.trainable[name]]
    thawed_earlier = checkpoint.manifest["ever_trainable"] if checkpoint else []
    built.ever_trainable = {*trainable_now, *thawed_earlier} - built.frozen
    is_synchronised = run.peers.count > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    built.needs_equal_passes = is_synchronised or built.sharded_root is not None
    if source:
        is_later_phase = run.state.first_step > 0
        built.started_from = weight_sources.read_info(source).started_from if is_later_phase else str(source.resolve())
    built.left_out, built.statistics = LeftOut(run, model), statistics_in(model)
    seed_generators(derive_key(config.seed, "helpers"), device)
    attach_helpers(task, device)
    run.peers.wait()
    if config.eval_only or config.distributed.exact_sum:  # where no DDP does it
        take_first_process_weights(run, model)
    run.seed("set-up")  # for what an edited loop builds next
    return model


def attach_helpers(task: Task, device: torch.device) -> None:
    """Set `task.helper_models`: frozen, in evaluation mode and on the device."""
    helpers = {name: helper.to(device).eval().requires_grad_(False) for name, helper in task.build_helpers().items()}
    object.__setattr__(task, "helper_models", helpers)


def _shard(run: Run, model: nn.Module) -> None:
    run.built.sharded_root = Objective(run, model, is_sharded=True)
    fsdp.shard(run.built.sharded_root, run.config, run.accelerator)  # which moves each block to the device in turn


def _names_stored(run: Run, model: nn.Module, source: Path | None) -> set[str]:
    """The tensors that the checkpoint or --init-from will fill."""
    names = set(run.checkpoint.weights()) if run.checkpoint else set()
    if source:
        stored, info = weight_sources.read_any(source)
        names |= names_given(model, stored) | info.resized.keys()
    return names


def _make_gradients_dense(model: nn.Module) -> None:
    kinds = nn.Embedding | nn.EmbeddingBag
    if sparse := {name: m for name, m in model.named_modules() if isinstance(m, kinds) and m.sparse}:
        names = shortlist(name or "the model" for name in sparse)
        log.info(f"The gradients of {names} are dense here, since torch neither clips nor shards sparse ones.")
    for module in sparse.values():
        module.sparse = False


def _data_info(run: Run) -> Mapping[str, Any]:
    """Stored weights keep the bounds or vocabulary that they were trained with."""
    if run.checkpoint:
        return run.checkpoint.info.data_info
    if run.config.init_from and run.config.init_strict:
        info = weight_sources.read_info(run.config.init_from)
        if is_same_task(info.config.get("recipe"), type(run.task)):
            if other := [key for key, value in run.data.info.items() if info.data_info.get(key, value) != value]:
                log.warning(
                    f"The data gives another {shortlist(other)} than {run.config.init_from} was trained with. "
                    "The model keeps the stored one; --no-init-strict builds it for this data instead."
                )
            return info.data_info
    return run.data.info


def _freeze_and_set_modes(run: Run, model: nn.Module) -> None:
    parameters = named_parameters(model, with_aliases=True)
    chosen = set(select("--freeze", run.config.freeze, _names(model)))
    frozen = {parameters[name].requires_grad_(False) for name in chosen if name in parameters}
    run.built.frozen = {name for name, parameter in named_parameters(model).items() if parameter in frozen}
    if not run.config.eval_only and len(frozen) == len(set(parameters.values())):
        cause = "--freeze names every parameter" if frozen else "The model has no parameters"
        raise UserError(f"{cause}, so there is nothing to train.")
    arrived, run.built.resting = modes_by_name(model), start_training(model)
    if run.built.resting and not run.config.eval_only:
        log.info(f"These parts arrived in evaluation mode, and stay in it: {shortlist(run.built.resting)}.")
    switched = [name for name, is_training in modes_by_name(model).items() if is_training and not arrived[name]]
    if switched and arrived[""] and run.checkpoint and run.checkpoint.manifest["format_version"] == 1:
        text = f"{switched[0]} has trained in evaluation mode so far, and is in training mode from here on."
        run.peers.on_main(lambda: add_notice(run.folder, run.state.logged_step, text))
    for name, module in model.named_modules():
        own = list(module.parameters(recurse=False))
        is_frozen = f"{plain_name(name)}.running_mean" in chosen or (own and frozen.issuperset(own))
        if is_frozen and getattr(module, "track_running_stats", False):
            module.eval()


def _check_later_phases(run: Run, model: nn.Module) -> None:
    for name, config in run.config._phase.later.items() if run.config._phase else ():
        try:
            select("--freeze", config.freeze, _names(model))
            select("--optim.clip-modules", config.optim.clip_modules, _names(model))
            sort_into_groups(model, config.optim, frozen=set())
        except UserError as error:
            raise UserError(f"In the phase {name!r}: {error}") from None


def _names(model: nn.Module) -> list[str]:
    return [*named_parameters(model, with_aliases=True), *(plain_name(name) for name, _ in model.named_buffers())]
