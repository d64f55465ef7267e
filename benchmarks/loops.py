"""One work in each of the loops, written as its own docs recommend."""

import contextlib
import io
import itertools
import logging
import warnings
from functools import partial

import torch
from torch.utils.data import DataLoader
from works import LOG_EVERY, LR, WORKS, Samples, Work, dataset_of, pair

import accel_train

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def loader_of(name):
    return DataLoader(dataset_of(name), WORKS[name].batch_size, shuffle=True, pin_memory=DEVICE == "cuda")


def batches(loader, steps):
    return enumerate(map(pair, itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)), 1)


def bare(name, folder, fused=None):
    from torch.utils.tensorboard import SummaryWriter

    model, writer = WORKS[name]().to(DEVICE), SummaryWriter(folder)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=fused)
    for step, (x, y) in batches(loader_of(name), model.steps):
        loss = model(x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True))["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % LOG_EVERY == 0:
            writer.add_scalar("loss", loss.item(), step)
    writer.close()


def plain_accelerate(name, folder):
    from accelerate import Accelerator

    accelerator, model = Accelerator(log_with="tensorboard", project_dir=folder), WORKS[name]()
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
    trainer = L.Trainer(
        max_steps=module.model.steps, devices=1, log_every_n_steps=LOG_EVERY, default_root_dir=folder, **quiet
    )
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(module, loader_of(name))


def hugging_face(name, folder):
    from transformers import Trainer, TrainingArguments

    model = WORKS[name]()
    sizes = {"max_steps": model.steps, "per_device_train_batch_size": model.batch_size, "logging_steps": LOG_EVERY}
    optim = {"learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {
        "save_strategy": "no",
        "report_to": "tensorboard",
        "disable_tqdm": True,
        "dataloader_pin_memory": DEVICE == "cuda",
    }
    data = Samples(*model.tensors())  # it takes dicts only
    with contextlib.redirect_stdout(io.StringIO()):
        Trainer(model, TrainingArguments(str(folder), **sizes, **optim, **quiet), train_dataset=data).train()


def ours(name, folder):
    task = Work(name)
    for _ in accel_train.run(task, accel_train.configure(task, out=folder)):
        pass


LOOPS = {
    "bare PyTorch": bare,
    "bare PyTorch, fused optimizer": partial(bare, fused=True),
    "plain Accelerate": plain_accelerate,
    "Lightning": lightning,
    "Hugging Face Trainer": hugging_face,
    "accel-train": ours,
}
