"""What a launch is: its model, its software and its command."""

import importlib.metadata
import platform
import shlex
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_train.base.name_globs import named_parameters
from accel_train.config.layers import HIDDEN, hide_secrets
from accel_train.config.task_lookup import task_file, task_name
from accel_train.context import Run
from accel_train.optim.combined import CombinedOptimizer


def headline(run: Run, model: nn.Module) -> str:
    split, accelerator = run.loader.split, run.accelerator
    total = sum(p.numel() for p in model.parameters())
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    length = f"{run.total_steps:,} steps" if run.total_steps else f"{run.config.minutes:g} minutes"
    how = "FSDP2" if run.built.sharded_root else "DDP" if split.processes > 1 else None
    traits = [accelerator.device.type, how, accelerator.mixed_precision != "no" and accelerator.mixed_precision]
    factors = (
        f"{split.processes} process{'es' * (split.processes > 1)} × "
        f"{split.accumulation} micro-batch{'es' * (split.accumulation > 1)}"
    )
    batch = (
        f"each step: {factors} of the batch sampler"
        if run.loader.lists
        else f"batch {split.batch_size} = {factors} × {split.micro_batch_size}"
    )
    return (
        f"{task_name(type(run.task))}{f', phase {run.phase}' if run.phase else ''}: {total:,} parameters "
        f"({trainable:,} trainable), {length}, into {run.folder}\n"
        f"{batch}, on {', '.join(filter(None, traits))}"
    )


def model_summary(model: nn.Module, optimizers: CombinedOptimizer) -> str:
    groups = zip(optimizers.group_names, optimizers.param_groups, strict=True)
    group_of = {parameter: name for name, group in groups for parameter in group["params"]}
    sizes: Counter[tuple[str, str, str]] = Counter()
    for name, parameter in named_parameters(model).items():
        status = ("trainable", group_of.get(parameter, "-")) if parameter.requires_grad else ("frozen", "-")
        sizes[name.rpartition(".")[0] or name, *status] += parameter.numel()
    width = max(len("module"), *(len(module) for module, _, _ in sizes))
    rows = [f"{module:{width}}  {size:>13,}  {status:9}  {group}" for (module, status, group), size in sizes.items()]
    header = f"{'module':{width}}  {'parameters':>13}  {'status':9}  group"
    return "\n".join([header, *rows, f"{'total':{width}}  {sizes.total():>13,}"]) + "\n"


def versions() -> dict[str, str]:
    installed = {
        package: next((found.version for found in importlib.metadata.distributions(name=package)), "unknown")
        for package in ("accel-train", "accelerate", "safetensors")
    }
    return installed | {"torch": str(torch.__version__), "python": platform.python_version()}


def describe_launch(run: Run) -> dict[str, Any]:
    """Never the environment, which holds credentials."""
    device = run.accelerator.device
    return {
        "time": time.strftime("%F %T"),
        "step": run.state.logged_step,
        "command": shlex.join(_without_secrets(sys.argv)),
        "note": run.config.note,
        "loop": run.identity.get("loop"),
        "processes": run.peers.count,
        "micro_batches": run.loader.split.micro_batches,
        "phase": run.phase,
        "total_steps": run.total_steps,
        "working_folder": str(Path.cwd()),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "versions": versions(),
        "git": _git((task_file(type(run.task)) or Path(sys.argv[0])).resolve().parent),
    }


def _without_secrets(arguments: list[str]) -> list[str]:
    shown = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        flag, equals, value = argument.partition("=") if argument.startswith("--") else (before, "", argument)
        is_value = bool(equals) or not argument.startswith("--")
        hidden = hide_secrets(value, flag) if is_value else argument
        shown.append(f"{flag}={hidden}" if equals else hidden if HIDDEN in hidden else argument)
    return shown


def _git(folder: Path) -> dict[str, Any] | None:
    try:
        command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
        lines = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=5, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    return {"commit": lines[0].split()[-1], "has_changes": any(not line.startswith("#") for line in lines)}
