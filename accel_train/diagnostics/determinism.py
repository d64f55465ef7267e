"""Say which line of the task needs an operation that --deterministic forbids."""

import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import torch
from torch import nn

from accel_train.base.errors import UserError
from accel_train.context import Run
from accel_train.training.forward_pass import prepare_batch
from accel_train.training.passes import all_terms

REFUSED = re.compile(r"(\S+).* does not have a deterministic implementation")
FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)\n(?: {4}(.+))?')
TORCH = str(Path(torch.__file__).parent) + "/"


class NotDeterministicError(UserError):
    def __init__(self, operation: str, place: str) -> None:
        super().__init__(operation, place)
        self.operation, self._place = operation, place

    def __str__(self) -> str:
        return (
            f"--deterministic forbids {self.operation}, which has no deterministic form on this device. {self._place}\n"
            "Compute that operation on the CPU (op(x.cpu()).to(x.device)), or by indexing, which is deterministic. Or "
            "leave the flag out, with --accept-changes if the run has a checkpoint: resumes then differ by rounding."
        )


@contextmanager
def explaining_determinism(run: Run, model: nn.Module) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (run.config.deterministic and (refused := REFUSED.match(str(error)))):
            raise
        calls = traceback.extract_tb(error.__traceback__)
        is_of_gradient = any(call.name == "_engine_run_backward" for call in calls)
        stack = _stack_of_forward_pass(run, model) if is_of_gradient else "".join(calls.format())
        raise NotDeterministicError(refused[1], _place_in(stack, is_of_gradient)) from error


def _stack_of_forward_pass(run: Run, model: nn.Module) -> str:
    """Take one pass again in torch's anomaly mode, which is too slow to leave on, and warns with that stack."""
    if run.built.sharded_root is not None:  # the other processes would have to come along
        return ""
    with warnings.catch_warnings(record=True, action="always") as caught, suppress(Exception), run.peers.alone():
        with closing(run.loader.steps(run.state.step, run.device)) as steps:
            batch = prepare_batch(run, next(steps)[0], run.progress)
        with torch.autograd.set_detect_anomaly(True, check_nan=False):
            total = sum(all_terms(run, model, batch, run.progress).values())
            trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
            torch.autograd.grad(total, trainable, allow_unused=True)  # type: ignore[arg-type]
    return next((str(each.message) for each in caught or () if "Traceback of forward call" in str(each.message)), "")


def _place_in(stack: str, is_of_gradient: bool) -> str:
    outside = [call for call in FRAME.findall(stack) if not call[0].startswith(TORCH) and "__torch_" not in call[2]]
    if not outside:
        return "A run on one process, without --compile, names the line."
    file, line, function, code = outside[-1]
    return f"It is {'the gradient of' if is_of_gradient else 'called by'} {function} ({file}:{line}):\n    {code}"
