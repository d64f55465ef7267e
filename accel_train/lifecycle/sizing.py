"""--micro-batch-size auto: try training steps of growing size on a model that is then thrown away."""

import copy
import dataclasses
import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from accel_train.base.torch_private import is_batch_norm
from accel_train.config.arithmetic import BatchSplit, divisors
from accel_train.context import BuiltModel, Cycle, Run, RunState
from accel_train.data.train_loader import MicroBatch, TrainLoader
from accel_train.lifecycle.resuming import Origin
from accel_train.model.building import build_model
from accel_train.model.ema import Ema
from accel_train.optim.closures import Closure
from accel_train.optim.combined import build_optimizer
from accel_train.runtime import fsdp
from accel_train.runtime.memory import available_host_memory, peak_memory
from accel_train.runtime.resource_errors import is_out_of_memory, out_of_memory
from accel_train.storage.run_folder import read_record
from accel_train.training.forward_pass import prepare_batch
from accel_train.training.growth import ModelChanges
from accel_train.training.passes import all_terms
from accel_train.training.weighing import weighted_sum

log = logging.getLogger(__name__)
HEADROOM = 0.05
"""The share of a device's memory that is left for larger samples, and for fragmentation."""


def with_micro_batch_size_that_fits(run: Run, origin: Origin) -> Run:
    """Collective. A run keeps the size that it has, as long as that still divides its batch."""
    config, peers = run.config, run.peers
    sizes = divisors(config.batch_size // peers.count)
    size = origin.identity["micro_batch_size"] if origin.identity else None
    if size is None and not config.fresh:
        size = peers.on_main(lambda: read_record(run.folder).get("micro_batch_size"))
    if size not in sizes:
        found = _search(run, [own for own in sizes if size is None or own < size])
        if error := next((each for each in peers.gather(found) if isinstance(each, str)), None):
            raise out_of_memory(MemoryError(error), "--micro-batch-size", 1)
        size = min(peers.gather(found))  # type: ignore[assignment]
        log.info(f"--micro-batch-size auto: {size} is the largest that fits.")
    sized = _with_size(run, size)  # type: ignore[arg-type]
    run.accelerator.gradient_accumulation_steps = sized.loader.split.accumulation
    return dataclasses.replace(sized, identity=run.identity | {"micro_batch_size": sized.loader.split.micro_batch_size})


def _with_size(run: Run, size: int) -> Run:
    split = BatchSplit(run.config.batch_size, size, run.peers.count)
    loader = TrainLoader(run.task, run.data, run.config, split, run.peers.rank, run.loader.key, run.rules)
    return dataclasses.replace(run, loader=loader)


def _search(run: Run, sizes: list[int]) -> int | str:
    """The largest size that fits on this process, or why none does. Upwards, so that no trial follows a failed one."""
    state = copy.deepcopy(run.task.state_dict())
    config = dataclasses.replace(run.config, workers=0, compile=False)
    trial = dataclasses.replace(
        run,
        task=copy.copy(run.task),
        config=config,
        cleanup=ExitStack(),
        state=RunState(),
        built=BuiltModel(is_for_sizing=True),
        cycle=Cycle(),
    )
    found: int | str = "no size was tried"
    try:
        for size in _sizes_that_fit(trial, sizes):
            found = size
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        found = found if isinstance(found, int) else str(error)
    trial.cleanup.close()
    run.task.load_state_dict(state)
    del trial
    gc.collect()
    if run.device.type == "cuda":
        torch.cuda.empty_cache()
    return found


def _sizes_that_fit(run: Run, sizes: list[int]) -> Iterator[int]:
    model, device = build_model(run), run.device
    ModelChanges(run, model).before_step(run.progress)
    optimizer, held = build_optimizer(run, model), [Ema(run, model), _ballast(run, model)]
    for group in optimizer.param_groups:  # without its warm-up, a real step could lead to NaNs that the task refuses
        group["lr"] = group.get("lr") and group["lr"] * 1e-6
    if len(sizes) > 1 and any(is_batch_norm(module) and module.training for module in model.modules()):
        sizes = [size for size in sizes if size > 1]  # batch norm refuses a single sample
    compute: Any = partial(_loss, run, model)
    if (root := run.built.sharded_root) is not None:
        fsdp.stop_communication(root)  # one process may run out of memory where another does not
        root.objective, compute = lambda _, *given: _loss(run, model, *given), root

    def backward(micro: MicroBatch) -> Tensor:
        with torch.enable_grad():
            loss = compute(prepare_batch(run, micro, run.progress, keep_original=True), micro.size)
            if loss.requires_grad:
                loss.backward()
        return loss.detach()

    at_smallest = None
    for size, next_size in zip(sizes, [*sizes[1:], None], strict=True):
        with run.peers.alone(), closing(_with_size(run, size).loader.steps(0, device)) as steps:
            for _ in range(2):  # the second with gradients and the optimizer's state in place
                micro = next(steps)[0]
                backward(micro)
                optimizer.step(_Again(partial(backward, micro)))
        yield size
        # A host that runs out of memory kills the process, so there the next size is judged by extrapolation.
        at_smallest = at_smallest or peak_memory(device)
        if device.type == "cpu" and next_size:
            needed = at_smallest + (peak_memory(device) - at_smallest) * 2 * next_size / size
            if needed - psutil.Process().memory_info().rss > available_host_memory() / run.peers.count:
                break
    del held


class _Again(Closure):
    """Reaches only an optimizer that needs a closure."""

    is_finite = True

    def __init__(self, backward: Callable[[], Tensor]) -> None:
        self._backward = backward

    def for_optimizer(self, zero_grad: Callable[[], None], starts_here: bool) -> Callable[[], Tensor]:
        return self._backward


def _loss(run: Run, model: nn.Module, batch: Any, size: int) -> Tensor:
    # batch_losses is promised the whole batch, for which copies of this micro-batch stand in.
    terms = all_terms(run, model, batch, run.progress, copies=run.config.batch_size // size)
    total = weighted_sum(terms, lambda _: 1.0)
    return torch.zeros(()) if total is None else total


def _ballast(run: Run, model: nn.Module) -> Tensor | None:
    """Stands in for DDP's buckets, and keeps the headroom."""
    device = run.device
    if device.type != "cuda":
        return None
    has_buckets = run.peers.count > 1 and run.built.sharded_root is None
    buckets = sum(p.nbytes for p in model.parameters() if p.requires_grad) if has_buckets else 0
    return torch.empty(buckets + int(HEADROOM * torch.cuda.mem_get_info(device)[1]), dtype=torch.uint8, device=device)
