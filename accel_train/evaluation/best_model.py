"""The best model so far, and early stopping."""

import dataclasses
import logging
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_train.base.errors import UserError
from accel_train.base.hazards import FIRST_RULES, Hazard, refuse
from accel_train.base.host_copy import host_copy
from accel_train.config.best_metric import Direction, choose_direction, key_of_best, weight_of_best
from accel_train.config.schema import EvalConfig
from accel_train.context import Run, RunState
from accel_train.model.weight_loading import explain_left_out, load_weights
from accel_train.runtime.shards import gathered, placed_like
from accel_train.storage import checkpoints as store
from accel_train.storage import layout, own_files, weight_sources
from accel_train.storage.weights import load_tensors, model_tensors, read_weights, save_weights_in_turn
from accel_train.task import defines

log = logging.getLogger(__name__)


def best_is_raw(config: EvalConfig) -> bool:
    """Whether --eval.best watches the raw weights, and not the EMA."""
    return config.weights == "raw" or (config.weights == "both" and "/raw/" in f"/{config.best}")


class BestModel:
    """Follows the metric of --eval.best."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model, self._config = run, model, run.config.eval
        self.path = run.folder / layout.BEST_MODEL
        self._direction: Direction | None = None
        if not self._config.best:
            return
        if not (run.data.val or defines(run.task, "model_metrics")):
            raise UserError("--eval.best needs a validation set, and build_data gave none.")
        # Otherwise only the first validation tells whether it is a loss term.
        if defines(run.task, "metrics") or not weight_of_best(run.config):
            self._direction = self._choose_direction(is_loss_term=False)

    def _choose_direction(self, is_loss_term: bool) -> Direction:
        direction, best = choose_direction(self._run.config, is_loss_term, self._run.rules), self._config.best
        log.info(f"The best model is the one with the {'lowest' if direction == 'min' else 'highest'} {best}.")
        return direction

    def consider(self, metrics: Mapping[str, float], loss_terms: Collection[str]) -> bool:
        """Count this validation, and return whether it is the best so far. `loss_terms` are keys of `metrics`."""
        run, state = self._run, self._run.state
        if not self._config.best:
            return False
        key = key_of_best(self._config.best, metrics)
        self._direction = self._direction or self._choose_direction(key.replace("/raw/", "/") in loss_terms)
        value, sign = metrics[key], 1 if self._direction == "min" else -1
        gain = math.inf if state.best_value is None else sign * (state.best_value - value)
        if math.isfinite(value) and gain > self._config.min_improvement:
            if state.evaluations_since_best > 0:
                state.stalls = [*state.stalls, state.evaluations_since_best]
            state.best_value, state.best_step, state.evaluations_since_best = value, state.logged_step, 0
            return True
        state.evaluations_since_best += 1
        if self._config.patience and state.evaluations_since_best >= self._config.patience and not run.is_trained:
            state.stopped_early = True
            log.info(f"Stopping early: {self._config.best} has not improved for {self._config.patience} evaluations.")
        return False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within it, the model has the best weights, in whatever shapes they had."""
        current = {name: tensor.detach().clone() for name, tensor in model_tensors(self._model).items()}
        try:
            load_best(self._run, self._model, self.path)
            yield
        finally:
            load_tensors(self._model, current, current)


def load_best(run: Run, model: nn.Module, path: Path) -> int:
    """Load the best weights, in whatever shapes they had, and return their step."""
    stored, info = weight_sources.read_any(path)
    if cause := explain_left_out(load_weights(run.task, model, stored, info, model_tensors(model)), info):
        raise UserError(f"The weights {path} cannot be loaded. {cause}")
    return info.step


def adapt_to_launch(state: RunState, is_reopened: bool, has_other_metric: bool) -> None:
    """For a run that stopped early and is made longer, or that now watches another metric."""
    if is_reopened:
        # A signal may have cut the deciding validation short. It is repeated, and must not count against the patience.
        state.stalls = [*state.stalls, max(0, state.evaluations_since_best)]
        state.stopped_early, state.evaluations_since_best = False, -int(state.validated_step != state.step)
    if has_other_metric:
        state.stalls = [*state.stalls, max(0, state.evaluations_since_best)]  # a plateau schedule keeps its drops
        state.best_value, state.best_step, state.evaluations_since_best = None, None, 0


def restore_best_file(run: Run, model: nn.Module) -> None:
    """Collective. The file may come from steps that a kill took back, or be missing on a new disk."""
    own = model_tensors(model)
    is_filled_in = run.state.best_step is not None and not run.config.export_trainable_only
    left_out = run.checkpoint.info.left_out if run.checkpoint and is_filled_in else {}
    whole = ((name, gathered(own[name].detach())) for name in left_out)
    constant = {name: host_copy(tensor) for name, tensor in whole if run.peers.is_main}
    if not run.peers.on_main(lambda: _match_file_to_state(run, own, constant)):
        run.state.best_value, run.state.best_step = None, None


def _match_file_to_state(run: Run, own: Mapping[str, Any], constant: Mapping[str, Any]) -> bool:
    step, path = run.state.best_step, run.folder / layout.BEST_MODEL
    if step is None:
        own_files.remove(run.folder, [layout.BEST_MODEL])
        return False
    try:
        if path.exists() and read_weights(path, with_tensors=False)[1].step == step:
            return True
    except UserError as error:
        log.warning(f"{error} Rebuilding it from its checkpoint.")
    source = run.folder / layout.CHECKPOINTS / store.checkpoint_name(step)
    if not source.exists() or store.find_damage(source):
        hazard = Hazard(
            "best model",
            f"The best weights, of step {step}, are lost with {source}.",
            f"Put that or {layout.BEST_MODEL} back. With --accept-changes, the search starts again from here.",
        )
        refuse(FIRST_RULES if run.config.accept_changes else run.rules, hazard)
        own_files.set_aside(run.folder, [layout.BEST_MODEL], "best")
        return False
    checkpoint = store.open_checkpoint(source)
    stored = checkpoint.evaluation_weights(with_ema=not best_is_raw(run.config.eval))
    stored |= {name: tensor for name, tensor in constant.items() if name not in stored}
    # The EMA is kept in float32 at least, whatever the model's dtype.
    forms = {name: torch.empty(v.shape, dtype=own.get(name, v).dtype, device="meta") for name, v in stored.items()}
    left_out = {name: checksum for name, checksum in checkpoint.info.left_out.items() if name not in stored}
    whole = ((name, placed_like(value, None)) for name, value in stored.items())
    save_weights_in_turn(forms, whole, path, dataclasses.replace(checkpoint.info, left_out=left_out))
    return True
