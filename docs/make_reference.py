"""Print docs/reference.md from the docstrings: `make docs`."""

import ast
import dataclasses
import inspect
import itertools
import re

import accel_train
from accel_train import first_loop_parts, loop, parts

HEAD = """# Reference

Written from the docstrings by `make docs`. These names, the [flags](flags.md) and the [methods of a task](tasks.md) are
the public API, and keep working in later releases. Everything else may change."""

ON_OTHER_PAGES = {"Config", "Task", "Media", "Image", "Video", "Figure", "Mesh", "Text", "Data", "Progress"}
MEMBERS_FOR_EDITS = {
    "Run": {"accelerator", "config", "task", "folder", "peers", "seed"},
    "Outcome": {"loss", "norms", "is_finite"},
    "MicroBatch": {"number", "batch", "samples"},
    "Reporter": {"log_media"},
}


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
    return [f"- {name}: {text_of(text)}".removesuffix(": ") for name, text in found.items()]


def entry(name, thing, is_shown):
    is_called = not (
        dataclasses.is_dataclass(thing) or (inspect.isclass(thing) and issubclass(thing, tuple | BaseException))
    )
    lines = [f"\n### {name}\n", f"{call_of(name, thing)}\n"] if is_called else [f"\n### {name}\n"]
    listed = members(thing, is_shown) if inspect.isclass(thing) else []
    return [*lines, text_of(thing.__doc__), *([""] if listed else []), *listed]


def page():
    lines = [HEAD, "\n## Running\n\nFrom `accel_train`."]
    for name in sorted(set(accel_train.__all__) - ON_OTHER_PAGES, key=lambda name: (name[0].isupper(), name)):
        lines += entry(name, getattr(accel_train, name), lambda member: not member.startswith("_"))
    lines.append("\n## The parts\n\nFrom `accel_train.parts`, in the order of [the loop](loop.md).")
    source = inspect.getsource(loop.train)
    used, older = set(re.findall(r"\.(\w+)", source)), []
    for name in sorted(parts.__all__, key=lambda name: (re.search(rf"\b{name}\b|\Z", source).start(), name)):
        if getattr(parts, name).__module__ == first_loop_parts.__name__:
            older.append(f"`{name}`")
        else:
            lines += entry(name, getattr(parts, name), (used | MEMBERS_FOR_EDITS.get(name, set())).__contains__)
    lines.append(f"\n{', '.join(older)} are there for [older copies](loop.md#older-copies).")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
