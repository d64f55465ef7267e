"""Print docs/flags.md from the dataclasses: `make docs`."""

import ast
import dataclasses
import inspect
import itertools

from accel_train import Config
from accel_train.config.conversion import flag_name, public_fields, to_plain
from accel_train.config.task_lookup import RECIPES, find_task

HEAD = """# Flags

Written from the dataclasses by `make docs`. A task may have other defaults, which its `--help` shows.

Later layers win: these defaults, the task's `default_settings`, each `--config FILE`, the flags. A config file is YAML
of up to 1 MiB with the same keys, nested, with dashes or underscores; `recipe` names the task, and `task` holds its
fields. A run's `config.yaml` is such a file.

`None` turns a setting off, and a switch has a `no-` form, like `--no-init-strict` or `--eval.no-at-start`. A flag that
takes names with values adds to the layers below it, and a repeated flag adds to itself. One length or interval replaces
those in other units below it."""


def table(title, cls, prefix):
    sources = [inspect.getsource(base) for base in cls.__mro__ if dataclasses.is_dataclass(base)]
    body = [statement for source in sources for statement in ast.parse(source).body[0].body]
    meanings = {
        field.target.id: text.value.value
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
    lines, defaults = [f"\n## {title}\n", "| flag | default | meaning |", "|---|---|---|"], to_plain(cls())
    for name, kind in public_fields(cls).items():
        if not dataclasses.is_dataclass(kind):
            default = "" if defaults[name] in ([], {}) else f"`{defaults[name]}`"
            meaning = meanings[name].replace("*", r"\*").replace("<", r"\<")
            lines.append(f"| `{flag_name(prefix + name)}` | {default} | {meaning} |")
        elif prefix:
            lines += table("", kind, f"{prefix}{name}.")[3:]
    return lines


def page():
    lines = [HEAD, *table("The run", Config, "")]
    for name, kind in public_fields(Config).items():
        if dataclasses.is_dataclass(kind):
            lines += table(kind.__doc__.rstrip("."), kind, f"{name}.")
    for recipe in RECIPES:
        lines += table(f"The `{recipe}` recipe", find_task(recipe), "task.")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
