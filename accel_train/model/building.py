"""Build the task's model, start it from stored weights, and freeze parts of it."""

import logging
from pathlib import Path

import torch
from torch import nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.hazards import Hazard, refuse
from accel_train.base.name_globs import named_parameters, plain_name, select
from accel_train.base.refused_pairs import RefusedPair
from accel_train.base.seeding import derive_key, seed_generators
from accel_train.base.torch_private import is_batch_norm
from accel_train.config.best_metric import choose_direction
from accel_train.context import Run
from accel_train.model.activation_checkpointing import recompute_activations
from accel_train.model.data_info import data_info_for
from accel_train.model.helpers import HelpersStart, attach_helpers, start_for_helpers
from accel_train.model.left_out import LeftOut
from accel_train.model.loan import Loan
from accel_train.model.meta_device import CountingSkippedWrites, Initialiser, allocate, meta_names, note_unfilled
from accel_train.model.modes import modes_by_name, start_training
from accel_train.model.replicas import take_first_process_buffers, take_first_process_weights
from accel_train.model.snapshots import restore_model
from accel_train.model.statistics import statistics_in
from accel_train.model.weight_loading import (
    call_build_model,
    init_from,
    is_imported,
    names_given,
    read_start,
    tensors_by_name,
)
from accel_train.optim.param_groups import sort_into_groups
from accel_train.runtime import fsdp
from accel_train.runtime.root import Root
from accel_train.runtime.shards import is_sharded
from accel_train.storage import weight_sources
from accel_train.storage.run_folder import add_notice
from accel_train.storage.weights import model_tensors
from accel_train.task import defines

log = logging.getLogger(__name__)


def build_model(run: Run) -> nn.Module:
    """Return the task's model on the device, in training mode, with the weights of the checkpoint or of --init-from."""
    task, config, checkpoint, device, built = run.task, run.config, run.checkpoint, run.device, run.built
    model = _built_by_task(run)
    model_tensors(model)  # which refuses what could not be saved
    run.peers.wait()  # a download may take longer than a collective waits
    built.shapes = {name: list(tensor.shape) for name, tensor in tensors_by_name(model).items()}
    _freeze_and_set_modes(run, model)
    is_sharded_now = fsdp.wants_sharding(config, run.accelerator) or any(map(is_sharded, model.parameters()))
    if is_sharded_now:
        fsdp.refuse_what_cannot_be_sharded(config, run.accelerator, model)
    source = config.init_from if checkpoint is None or checkpoint.info.left_out else None
    start = start_for_helpers(run, model) if defines(task, "build_helpers") else None
    if is_sharded_now and (checkpoint is None or checkpoint.info.left_out or start):
        take_first_process_weights(run, model)
    initialiser = Initialiser(model, _names_stored(run, model, source, start)) if meta_names(model) else None

    if config.distributed.sync_batch_norm and run.peers.count > 1:
        _synchronise_batch_norm(model, device)
    _make_gradients_dense(model)
    _check_later_phases(run, model)
    recompute_activations(model, config.recompute)
    built.trainable = {name: p.requires_grad for name, p in named_parameters(model).items()}
    built.modes = modes_by_name(model)

    # Sharded first, so that each process reads only its own part; unless stored weights decide the shapes, or
    # `build_helpers` may copy the model.
    has_grown = (checkpoint and checkpoint.info.resized) or (source and weight_sources.read_info(source).resized)
    is_sharded_last = has_grown or (source and is_imported(task, source)) or (start and not initialiser)
    if is_sharded_now and not is_sharded_last:
        _shard(run, model)
    if initialiser:
        allocate(model, device)
        _fill(run, model, initialiser)
    if start:
        if start.source:
            init_from(run, model, start.source)
        if not is_sharded_now:
            model.to(device)
        seed_generators(derive_key(config.seed, "helpers"), device)
        attach_helpers(task, device)
    if source and not (start and start.source == source):
        init_from(run, model, source)
    if checkpoint:
        restore_model(run, model, checkpoint)
    if is_sharded_now and is_sharded_last:
        _shard(run, model)
    if built.sharded_root:
        fsdp.initialise(built.sharded_root)
    else:
        model.to(device)

    trainable_now = [name for name, p in named_parameters(model).items() if p.requires_grad or built.trainable[name]]
    unfrozen_earlier = checkpoint.manifest["ever_trainable"] if checkpoint else []
    built.ever_trainable = {*trainable_now, *unfrozen_earlier} - built.frozen
    is_synchronised = run.peers.count > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    built.needs_equal_passes = is_synchronised or built.sharded_root is not None
    if source:
        is_later_phase = run.state.first_step > 0
        built.started_from = weight_sources.read_info(source).started_from if is_later_phase else str(source.resolve())
    built.left_out, built.statistics = LeftOut(run, model), statistics_in(model)
    run.peers.wait()
    if config.eval_only or config.distributed.exact_sum:  # where no DDP does it
        take_first_process_weights(run, model)
    elif not built.sharded_root:  # DDP passes over the non-persistent ones
        take_first_process_buffers(run, model)
    run.seed("set-up")  # for what an edited loop builds next
    return model


def _built_by_task(run: Run) -> nn.Module:
    info = data_info_for(run)

    def build() -> nn.Module:
        seed_generators(run.config.seed, run.device)  # the weights are those of torch.manual_seed(seed)
        return call_build_model(run.task, info)

    model = build()
    if (
        meta_names(model)
        and run.checkpoint is None
        and all(p.is_meta and not is_sharded(p) for p in model.parameters())
    ):
        with CountingSkippedWrites():  # only now, when a second build is known to be cheap
            model = build()
    run.cleanup.callback(Loan(model, with_values=run.built.is_for_sizing).end)
    return model


def _fill(run: Run, model: nn.Module, initialiser: Initialiser) -> None:
    rewritten = initialiser.fill(model, run.config.seed)
    if run.checkpoint or run.config.eval_only:  # they start from stored values, or are refused for lacking them
        return
    note_unfilled(run, initialiser.frozen(model))
    if rewritten:
        hazard = Hazard(
            "initialisation",
            f"build_model writes to {shortlist(rewritten, 6)} beyond what reset_parameters() does. On the meta device "
            "that is lost.",
            "Move it into a reset_parameters() of their module, or of one above it.",
        )
        refuse(run.rules, hazard)


def _shard(run: Run, model: nn.Module) -> None:
    run.built.sharded_root = Root(model, run.accelerator)
    fsdp.shard(run.built.sharded_root, run.config, run.accelerator)  # which moves each block to the device in turn


def _names_stored(run: Run, model: nn.Module, source: Path | None, start: HelpersStart | None) -> set[str]:
    """The tensors that the checkpoint or --init-from will fill before anything reads them."""
    names = set(run.checkpoint.weights()) if run.checkpoint else set()
    if start and start.holds_model:
        names, source = set(), start.source
    if source:
        stored, info = read_start(run, model, source)
        names |= names_given(model, stored) | info.resized.keys()
    return names


def _synchronise_batch_norm(model: nn.Module, device: torch.device) -> None:
    """In place. torch's own conversion makes new modules, which lack a subclass's code and any hook."""
    if device.type == "cpu":
        raise RefusedPair("synchronised on CPUs")
    for module in model.modules():
        if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            vars(module)["process_group"], module.__class__ = None, nn.SyncBatchNorm
        elif is_batch_norm(module) and not isinstance(module, nn.SyncBatchNorm):
            raise UserError(
                f"--distributed.sync-batch-norm would drop the code of your batch norm ({type(module).__name__}). "
                "Make it a subclass of SyncBatchNorm in build_model, as timm's convert_sync_batchnorm does."
            )


def _make_gradients_dense(model: nn.Module) -> None:
    kinds = nn.Embedding | nn.EmbeddingBag
    if sparse := {name: m for name, m in model.named_modules() if isinstance(m, kinds) and m.sparse}:
        names = shortlist(name or "the model" for name in sparse)
        log.info(f"The gradients of {names} are dense here, since torch neither clips nor shards sparse ones.")
    for module in sparse.values():
        module.sparse = False


def _freeze_and_set_modes(run: Run, model: nn.Module) -> None:
    parameters = named_parameters(model, with_aliases=True)
    chosen = set(select("--freeze", run.config.freeze, _names(model)))
    frozen = {parameters[name].requires_grad_(False) for name in chosen if name in parameters}
    run.built.frozen = {name for name, parameter in named_parameters(model).items() if parameter in frozen}
    if not run.config.eval_only and len(frozen) == len(set(parameters.values())):
        cause = "--freeze names every parameter" if frozen else "The model has no parameters"
        raise UserError(f"{cause}, so there is nothing to train.")
    arrived, run.built.in_eval_mode = modes_by_name(model), start_training(model)
    if run.built.in_eval_mode and not run.config.eval_only:
        log.info(f"These parts arrived in evaluation mode, and stay in it: {shortlist(run.built.in_eval_mode)}.")
    switched = [name for name, is_training in modes_by_name(model).items() if is_training and not arrived[name]]
    if switched and arrived[""] and run.checkpoint and run.checkpoint.manifest["format_version"] == 1:
        text = f"{switched[0]} has trained in evaluation mode so far, and is in training mode from here on."
        run.writes.do(lambda: run.peers.on_main(lambda: add_notice(run.folder, run.state.logged_step, text)))
    for name, module in model.named_modules():
        own = list(module.parameters(recurse=False))
        is_frozen = f"{plain_name(name)}.running_mean" in chosen or (own and frozen.issuperset(own))
        if is_frozen and getattr(module, "track_running_stats", False):
            module.eval()


def _check_later_phases(run: Run, model: nn.Module) -> None:
    if run.config._call.phase is None:
        return
    for name, config in run.config._call.phase.later.items():
        try:
            select("--freeze", config.freeze, _names(model))
            select("--optim.clip-modules", config.optim.clip_modules, _names(model))
            sort_into_groups(model, config.optim, set(), run.rules)
            if config.eval.best and defines(run.task, "metrics"):
                choose_direction(config, is_loss_term=False, rules=run.rules)
        except UserError as error:
            raise UserError(f"In the phase {name!r}: {error}") from None


def _names(model: nn.Module) -> list[str]:
    return [*named_parameters(model, with_aliases=True), *(plain_name(name) for name, _ in model.named_buffers())]
