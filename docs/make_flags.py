"""Print docs/flags.md from the dataclasses: `make docs`."""

import dataclasses

from accel_train import Config
from accel_train.commands.help import flags_of
from accel_train.config.conversion import flag_name, public_fields, to_plain
from accel_train.config.task_lookup import RECIPES, find_task

HEAD = """# Flags

Written from the dataclasses by `make docs`. A task may have other defaults, which its `--help` shows;
`--help GROUP` and `--help all` show the rest.

Settings apply in this order, later ones overriding earlier ones: these defaults, the task's `default_settings`, each
`--config FILE`, the flags. A config file, like a run's `config.yaml`, is YAML of up to 1 MiB with the same keys,
nested, with `-` or `_`; `recipe` names the task, and `task` holds its fields.

Each flag is shown with its default, unless that is `None`, empty or off. `None` turns a setting off, and a switch has a
`no-` form, like `--no-init-strict` or `--eval.no-at-start`. Flags that take names with values add to earlier settings.
A length or interval replaces an earlier one in other units."""

SCENE_RECIPES = ("radiance", "splat", "surface")


def line_of(flag):
    default = to_plain(flag.default)
    is_unset = default is None or default is False or default in ([], {})
    shown = "" if is_unset else f" (`{default}`)"
    meaning = flag.meaning.replace("*", r"\*").replace("<", r"\<")
    return f"- `{flag_name(flag.path)}`{shown}: {meaning}"


def lines_of(settings, prefix):
    return [line_of(flag) for flag in flags_of(settings, prefix)]


def page():
    lines = [HEAD, "\n## The run\n", *(line_of(flag) for flag in flags_of(Config()) if "." not in flag.path)]
    for name, kind in public_fields(Config).items():
        if dataclasses.is_dataclass(kind):
            lines += [f"\n## {kind.__doc__.rstrip('.')}\n", *lines_of(kind(), f"{name}.")]
    recipes = {recipe: lines_of(find_task(recipe)(), "task.") for recipe in RECIPES}
    shared = [line for line in recipes["splat"] if all(line in recipes[recipe] for recipe in SCENE_RECIPES)]
    lines += ["\n## Shared by `radiance`, `splat` and `surface`\n", *shared]
    for recipe, own in recipes.items():
        lines.append(f"\n## The `{recipe}` recipe\n")
        lines += [line for line in own if recipe not in SCENE_RECIPES or line not in shared]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
