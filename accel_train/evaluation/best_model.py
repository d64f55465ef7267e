"""The best model so far, and early stopping."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from accel_train.base.errors import UserError, no_match
from accel_train.base.host_copy import host_copy
from accel_train.context import Run
from accel_train.model.exporting import export_weights
from accel_train.runtime.fsdp import gathered, placed_like
from accel_train.storage import checkpoints as store
from accel_train.storage.weights import load_tensors, model_tensors, read_weights, save_weights
from accel_train.task import defines

log = logging.getLogger(__name__)

HIGHER_IS_BETTER = re.compile(
    r"(^|_)(psnr|ssim|m?iou|acc|accuracy|auc|auroc|m?ap|f|fscore|dice|precision|recall|bleu|rouge|reward|top|r2)\d*($|[_@])"
)


class BestModel:
    """Keeps `best.safetensors` in step with the run's state."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self._run, self._model, self._config = run, model, run.config.eval
        self.path = run.folder / "best.safetensors"
        name = (self._config.best or "").rpartition("/")[2].lower()
        guess = "max" if HIGHER_IS_BETTER.search(name) and not re.search("loss|err", name) else "min"
        self._sign = 1 if (guess if self._config.direction == "auto" else self._config.direction) == "min" else -1
        if self._config.best:
            if not (run.data.val or defines(run.task, "model_metrics")):
                raise UserError("--eval.best needs a validation set, and build_data gave none.")
            log.info(
                f"The best model is the one with the {'lowest' if self._sign > 0 else 'highest'} {self._config.best}."
            )
        own = model_tensors(model)
        left_out = {name: gathered(own[name].detach()) for name in (run.checkpoint.left_out if run.checkpoint else ())}
        if not run.peers.on_main(lambda: self._match_file_to_state(left_out)):
            run.state.best_value, run.state.best_step = None, None

    def _match_file_to_state(self, left_out: Mapping[str, Tensor]) -> bool:
        """The file may come from steps that a kill took back, or be missing on a new disk."""
        step = self._run.state.best_step
        if step is None:
            self.path.unlink(missing_ok=True)
            return False
        try:
            if self.path.exists() and read_weights(self.path, with_tensors=False)[1].step == step:
                return True
        except UserError as error:
            log.warning(f"{error} Rebuilding it from its checkpoint.")
        source = self._run.folder / "checkpoints" / store.checkpoint_name(step)
        if not source.exists() or store.find_damage(source):
            log.warning(f"The best weights, of step {step}, are lost with {source}. The search starts again.")
            self.path.unlink(missing_ok=True)
            return False
        checkpoint = store.open_checkpoint(source)
        tensors = {name: placed_like(value, None) for name, value in checkpoint.averaged_weights().items()}
        tensors |= {name: host_copy(tensor) for name, tensor in left_out.items() if name not in tensors}
        save_weights(tensors, self.path, checkpoint.info)
        return True

    def find_metric(self, figures: Mapping[str, float]) -> float:
        name = self._config.best or ""
        for key in (name, f"val/{name}"):
            if key in figures:
                return figures[key]
        raise no_match("--eval.best", name, figures)

    def consider(self, figures: Mapping[str, float]) -> bool:
        """Collective, while the model has the weights that gave these figures."""
        run, state = self._run, self._run.state
        if not self._config.best:
            return False
        value = self.find_metric(figures)
        gain = math.inf if state.best_value is None else self._sign * (state.best_value - value)
        if math.isfinite(value) and gain > self._config.min_improvement:
            state.best_value, state.best_step, state.evaluations_since_best = value, state.logged_step, 0
            export_weights(run, self._model, self.path)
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
        load_tensors(self._model, read_weights(self.path)[0], current)
        try:
            yield
        finally:
            load_tensors(self._model, current, current)
