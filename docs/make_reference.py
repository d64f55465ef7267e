"""Print docs/reference.md from the docstrings: `make docs`."""

import ast
import dataclasses
import inspect
import itertools

import accel_train
from accel_train import parts

HEAD = """# Reference

Written from the docstrings by `make docs`. These names, the [flags](flags.md) and the [methods of a task](tasks.md) are
the public API, and keep working in later releases. Everything else may change."""

PARTS_HEAD = """
## The parts

From `accel_train.parts`, in the order of [the loop](loop.md). `help(parts.NAME)` has the details. † marks those that
can be collective: every process must call them, in the same order.
"""

ON_OTHER_PAGES = {"Config", "Task", "Media", "Image", "Video", "Figure", "Mesh", "Text", "Data", "Progress"}
PARTS = {
    "open_run": [],
    "build_model": [],
    "wrap_objective": [],
    "build_optimizer": [],
    "Schedules": ["apply", "step_on_plateau"],
    "Ema": ["update"],
    "ModelChanges": ["before_step", "carry_over", "after_step"],
    "NonFiniteGuard": ["begin", "skip"],
    "GradientAnalysis": ["measure_step"],
    "Reporter": ["section", "add", "log_training", "log", "log_gradients", "log_media"],
    "ModelEvaluator": ["validate", "keep_if_best", "test", "visualize", "visualize_training"],
    "Checkpoints": ["restore", "save", "wait"],
    "Cadence": ["at_start", "agree"],
    "MicroBatch": ["number", "batch", "samples"],
    "Outcome": ["loss", "norms", "is_finite", "last_batch", "should_apply", "as_step"],
    "weigh_terms": [],
    "embed_ahead": [],
    "StepRecord": ["add", "read"],
    "prepare_batch": [],
    "clip_gradients": [],
    "Due": ["log", "validate", "is_extra", "visualize", "visualize_training", "test", "save"],
    "Closure": [],
    "announce_stop": [],
    "export_model": [],
    "export_task_files": [],
    "write_results": [],
    "Run": [
        *("task", "config", "accelerator", "peers", "folder", "is_finished", "state", "progress"),
        *("is_trained", "is_stopping", "batches_until_done", "paused", "seed"),
    ],
    "to_device": [],
}
"""Each part with the members that a loop may use, in the loop's order."""


def text_of(docstring):
    return " ".join(inspect.cleandoc(docstring or "").split())


def call_of(name, function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    shown = [str(p) for p in parameters if p.name != "self" and not p.name.startswith("_")]
    return f"`{name}({', '.join(shown)})`"


def field_docstrings(cls):
    body = ast.parse(inspect.getsource(cls)).body[0].body
    return {
        field.target.id: text.value.value if isinstance(text, ast.Expr) else ""
        for field, text in itertools.pairwise([*body, None])
        if isinstance(field, ast.AnnAssign)
    }


def members(cls, is_shown):
    found = {f"`{name}`": text for name, text in field_docstrings(cls).items() if is_shown(name)}
    for name, member in vars(cls).items():
        if is_shown(name) and inspect.isfunction(member):
            found[call_of(name, member)] = member.__doc__
        elif is_shown(name) and isinstance(member, property):
            found[f"`{name}`"] = member.__doc__
    return found


def is_called(thing):
    is_record = inspect.isclass(thing) and issubclass(thing, tuple | BaseException)
    return not (is_record or dataclasses.is_dataclass(thing))


def marked(name, docstring):
    return name + "†" if "collective" in (docstring or "").lower() else name


def entry(name, thing):
    lines = [f"\n### {name}\n"]
    if is_called(thing):
        lines.append(f"{call_of(name, thing)}\n")
    lines.append(text_of(thing.__doc__))
    listed = members(thing, lambda member: not member.startswith("_")) if inspect.isclass(thing) else {}
    if listed:
        lines += ["", *(f"- {member}: {text_of(text)}".removesuffix(": ") for member, text in listed.items())]
    return lines


def part(name, thing):
    title = marked(call_of(name, thing) if is_called(thing) else f"`{name}`", thing.__doc__)
    summary = text_of(thing.__doc__).split(". ")[0].removesuffix(".")
    line = f"- {title}: {summary}."
    if PARTS[name]:
        listed = members(thing, PARTS[name].__contains__)
        line += f"\n  Members: {', '.join(marked(member, text) for member, text in listed.items())}."
    return line


def page():
    lines = [HEAD, "\n## Running\n\nFrom `accel_train`."]
    for name in sorted(set(accel_train.__all__) - ON_OTHER_PAGES, key=lambda name: (name[0].isupper(), name)):
        lines += entry(name, getattr(accel_train, name))
    lines.append(PARTS_HEAD)
    lines += [part(name, getattr(parts, name)) for name in sorted(parts.__all__, key=list(PARTS).index)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
