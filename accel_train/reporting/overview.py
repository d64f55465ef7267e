"""What a launch is: its model, its software and its command."""

import dataclasses
import importlib.metadata
import platform
import shlex
import subprocess
import sys
import time
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel_train.base.errors import counted
from accel_train.base.name_globs import named_parameters
from accel_train.config.conversion import is_data, to_plain
from accel_train.config.privacy import HIDDEN, is_secret, without_credentials
from accel_train.config.task_code import TaskCode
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
    factors = f"{counted(split.processes, 'process')} × {counted(split.accumulation, 'micro-batch')}"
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


@cache
def versions() -> dict[str, str]:
    installed = {
        package: next((found.version for found in importlib.metadata.distributions(name=package)), "unknown")
        for package in ("accel-train", "accelerate", "safetensors")
    }
    return installed | {"torch": str(torch.__version__), "python": platform.python_version()}


def describe_launch(run: Run) -> dict[str, Any]:
    """Never the environment, which holds credentials."""
    device = run.device
    return {
        "time": time.strftime("%F %T"),
        "step": run.state.logged_step,
        "command": shlex.join(without_secrets(sys.argv, run.turns.logs.credentials)),
        "note": run.identity["settings"]["note"],
        "rules": run.rules,
        "changed_fields": _changed_fields(type(run.task), run.identity["settings"]["task"]),
        "loop": run.identity.get("loop"),
        "processes": run.peers.count,
        "micro_batches": run.loader.split.micro_batches,
        "phase": run.phase,
        "total_steps": run.total_steps,
        "working_folder": str(Path.cwd()),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "versions": versions(),
        "git": _git((task_file(type(run.task)) or Path(sys.argv[0])).resolve().parent, TaskCode(run.task).files),
    }


def _changed_fields(cls: Any, values: dict[str, Any]) -> list[str]:
    """Those that have not their default. A report compares the others with runs that are older than the field."""
    if not dataclasses.is_dataclass(cls):
        return []
    changed = []
    for field in dataclasses.fields(cls):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        is_plain = default is not dataclasses.MISSING and not is_data(default)
        if field.name in values and not (is_plain and to_plain(default) == values[field.name]):
            changed.append(field.name)
    return changed


def without_secrets(arguments: list[str], credentials: list[str]) -> list[str]:
    """A word is named by its flag and, in a list of pairs, by the word before it."""
    shown, flag = [], ""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("--"):
            flag = argument.partition("=")[0]
        elif is_secret(flag, argument) or (before.replace("-", "_").isidentifier() and is_secret(before, argument)):
            argument = HIDDEN
        name, equals, value = argument.partition("=")
        if equals and name == flag and is_secret(flag, value):
            argument = f"{flag}={HIDDEN}"
        shown.append(without_credentials(argument, credentials))
    return shown


def _git(folder: Path, code: set[Path]) -> dict[str, Any] | None:
    """The commit, and whether the run's code is other than that: changed, or in a file that was never added."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", *words]
        return subprocess.run(command, cwd=folder, capture_output=True, timeout=5, check=True).stdout.decode(
            errors="replace"
        )

    try:
        lines = git("status", "--porcelain=v2", "--branch", "--untracked-files=no").splitlines()
        top = Path(git("rev-parse", "--show-toplevel").strip())
        files = {*code, *(Path(each).resolve() for each in sys.argv[:1] if each.endswith(".py"))}
        inside = [str(file) for file in files if file.is_relative_to(top) and "site-packages" not in file.parts]
        untracked = git("ls-files", "--others", "--", *inside) if inside else ""
    except (OSError, subprocess.SubprocessError):
        return None
    has_changes = bool(untracked) or any(not line.startswith("#") for line in lines)
    return {"commit": lines[0].split()[-1], "has_changes": has_changes}
