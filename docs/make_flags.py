"""Print docs/flags.md from the dataclasses: `make docs`."""

import dataclasses

from accel_train import Config
from accel_train.commands.help import flags_of
from accel_train.config.conversion import flag_name, public_fields, to_plain
from accel_train.config.task_lookup import RECIPES, find_task

HEAD = """# Flags

Written from the dataclasses by `make docs`. A task may have other defaults, which its `--help` shows;
`--help GROUP` and `--help all` show the rest.

Later layers win: these defaults, the task's `default_settings`, each `--config FILE`, the flags. A config file is YAML
of up to 1 MiB with the same keys, nested, with dashes or underscores; `recipe` names the task, and `task` holds its
fields. A run's `config.yaml` is such a file.

`None` turns a setting off, and a switch has a `no-` form, like `--no-init-strict` or `--eval.no-at-start`. A flag that
takes names with values adds to the layers below it, and a repeated flag adds to itself. One length or interval replaces
those in other units below it."""


def table(title, flags):
    lines = [f"\n## {title}\n", "| flag | default | meaning |", "|---|---|---|"]
    for flag in flags:
        default = "" if to_plain(flag.default) in ([], {}) else f"`{to_plain(flag.default)}`"
        meaning = flag.meaning.replace("*", r"\*").replace("<", r"\<")
        lines.append(f"| `{flag_name(flag.path)}` | {default} | {meaning} |")
    return lines


def page():
    lines = [HEAD, *table("The run", [flag for flag in flags_of(Config()) if "." not in flag.path])]
    for name, kind in public_fields(Config).items():
        if dataclasses.is_dataclass(kind):
            lines += table(kind.__doc__.rstrip("."), flags_of(kind(), f"{name}."))
    for recipe in RECIPES:
        lines += table(f"The `{recipe}` recipe", flags_of(find_task(recipe)(), "task."))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
