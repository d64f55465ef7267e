"""`accel-train new DIR`"""

import os
from pathlib import Path

import tyro

from accel_train.base.errors import UserError, shortlist

PACKAGE = Path(__file__).parents[1]


def new(folder: Path, /) -> None:
    """Write a project that trains at once, with its own copy of the loop. Nothing is overwritten.

    Args:
        folder: Where; it may exist, and may be `.`.
    """
    # A wheel carries the launch configs inside the package, and a checkout beside it.
    configs = next(path for path in (PACKAGE / "launch_configs", PACKAGE.parent / "launch_configs") if path.is_dir())
    sources = {Path(name): PACKAGE / "commands" / "template" / name for name in ("train.py", "task.py")}
    sources[Path("loop.py")] = PACKAGE / "loop.py"
    sources |= {Path("launch_configs", path.name): path for path in sorted(configs.iterdir()) if path.is_file()}
    if taken := [name for name in sources if os.path.lexists(folder / name)]:
        raise UserError(f"{folder} already has {shortlist(taken)}. Nothing was written: choose another folder.")
    try:
        (folder / "launch_configs").mkdir(parents=True, exist_ok=True)
        for name, source in sources.items():
            with (folder / name).open("xb") as file:
                file.write(source.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    print(
        f"Wrote {folder}: task.py is yours to fill in, and loop.py is yours to change. In that folder:\n"
        "  accelerate launch train.py       trains; add --help for the flags\n"
        "  accel-train check task.py        looks for faults in your task\n"
        "  accelerate launch --config_file launch_configs/cpu_ddp.yaml train.py --out runs/two"
    )


def main(arguments: list[str]) -> None:
    tyro.cli(new, args=arguments, prog="accel-train new")
