"""One work in each of the loops, written as its own docs recommend."""

import contextlib
import io
import itertools
import logging
import os
import runpy
import sys
import warnings
from functools import partial

import torch
import works
from devices import DEVICE, wait
from torch.utils.data import DataLoader
from works import LOG_EVERY, LR, WORKS, Samples, dataset_of, pair

from accel_train.commands.new import new


def loader_of(name):
    work = WORKS[name]
    return DataLoader(dataset_of(name), work.batch_size, True, num_workers=work.workers, pin_memory=DEVICE == "cuda")


def batches(loader, steps):
    return enumerate(map(pair, itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)), 1)


def bare(name, folder, fused=None, waits=False, deterministic=False):
    from torch.utils.tensorboard import SummaryWriter

    if deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
    model, writer = WORKS[name]().to(DEVICE), SummaryWriter(folder)
    forward = torch.autocast(DEVICE, torch.bfloat16)(model) if model.in_bf16 else model
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=fused)
    for step, (x, y) in batches(loader_of(name), model.steps):
        loss = forward(x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True))["loss"]
        loss.backward()
        if waits:
            loss.item()
        optimizer.step()
        optimizer.zero_grad()
        if step % LOG_EVERY == 0:
            writer.add_scalar("loss", loss.item(), step)
    writer.close()


def replayed_graph(name, folder):
    """The passes and the update as one CUDA graph, which bounds what any loop could gain."""
    model = WORKS[name]().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True, capturable=True)
    inputs = [tensor.to(DEVICE) for tensor in pair(next(iter(loader_of(name))))]

    def take_step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=model.in_bf16, cache_enabled=False):
            loss = model.loss(*inputs)
        loss.backward()
        optimizer.step()
        return loss.detach()

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    wait()
    with torch.cuda.stream(side):  # libraries set themselves up in the first steps, which a graph must not hold
        for _ in range(3):
            take_step()
    wait()
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        loss = take_step()
    for step, batch in batches(loader_of(name), model.steps):
        model.note_step()
        for place, tensor in zip(inputs, batch, strict=True):
            place.copy_(tensor, non_blocking=True)
        graph.replay()
        if step % LOG_EVERY == 0:
            loss.item()


def plain_accelerate(name, folder):
    from accelerate import Accelerator

    model = WORKS[name]()
    accelerator = Accelerator(
        mixed_precision="bf16" if model.in_bf16 else "no", log_with="tensorboard", project_dir=folder
    )
    accelerator.init_trackers("run")
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader_of(name))
    for step, (x, y) in batches(loader, model.steps):
        with accelerator.accumulate(model):
            loss = model(x, y)["loss"]
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if step % LOG_EVERY == 0:
            accelerator.log({"loss": loss.item()}, step)
    accelerator.end_training()


def lightning(name, folder):
    import lightning as L
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = WORKS[name]()

        def training_step(self, batch):
            loss = self.model(*pair(batch))["loss"]
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), LR, weight_decay=0)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module = Module()
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    how = {"devices": 1, "precision": "bf16-mixed" if module.model.in_bf16 else 32, "max_steps": module.model.steps}
    alone = [LightningEnvironment()]  # or it starts MPI, where that is installed
    trainer = L.Trainer(log_every_n_steps=LOG_EVERY, default_root_dir=folder, plugins=alone, **how, **quiet)
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(module, loader_of(name))


def hugging_face(name, folder):
    from transformers import Trainer, TrainingArguments

    model = WORKS[name]()
    sizes = {"max_steps": model.steps, "per_device_train_batch_size": model.batch_size, "logging_steps": LOG_EVERY}
    optim = {"learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": model.in_bf16}
    quiet = {
        "save_strategy": "no",
        "report_to": "tensorboard",
        "disable_tqdm": True,
        "dataloader_num_workers": model.workers,
        "dataloader_pin_memory": DEVICE == "cuda",
    }
    data = Samples(*model.tensors())  # it takes dicts only
    with contextlib.redirect_stdout(io.StringIO()):
        Trainer(model, TrainingArguments(str(folder), **sizes, **optim, **quiet), train_dataset=data).train()


def ours(name, folder, flags=()):
    """The train.py and the copy of the loop that `accel-train new` writes."""
    with contextlib.redirect_stdout(io.StringIO()):
        new(folder)
    sys.path.insert(0, str(folder))
    sys.argv = [str(folder / "train.py"), f"{works.__file__}:Work", "--task.name", name, "--out", str(folder / "run")]
    sys.argv += flags
    runpy.run_path(sys.argv[0], run_name="__main__")


LOOPS = {
    "bare PyTorch": bare,
    "bare PyTorch, fused optimizer": partial(bare, fused=True),
    "plain Accelerate": plain_accelerate,
    "Lightning": lightning,
    "Hugging Face Trainer": hugging_face,
    "accel-train": ours,
}


ON_GPUS = {
    "fused, with one wait a step": partial(bare, fused=True, waits=True),
    "fused and deterministic": partial(bare, fused=True, deterministic=True),
    "fused, as a CUDA graph": replayed_graph,
    "accel-train --deterministic": partial(ours, flags=["--deterministic"]),
}
