"""Describe the public names and flags. Run at a release, it writes the file that later releases are held to:

python tests/released_surface.py > tests/fixtures/released/surface.json
"""

import dataclasses
import importlib
import inspect
import json
from functools import reduce

import accel_train
import accel_train.parts

RECIPES = {
    "radiance": "Radiance",
    "splat": "Splat",
    "surface": "Surface",
    "sdf": "Sdf",
    "multiview": "Multiview",
    "motion": "Motion",
    "text": "LanguageModel",
}
GROUPS = ("Optim", "Data", "Eval", "Checkpoint", "Log", "Media", "Track", "Distributed", "Cuda")
DOCUMENTED = [
    "accel_train.loop:train",
    "accel_train.config:Schedule",
    *(f"accel_train.config:{group}Config" for group in GROUPS),
    *(f"accel_train.recipes.{recipe}:{name}" for recipe, name in RECIPES.items()),
    "accel_train.recipes.scenes.cameras:Camera",
    "accel_train.recipes.scenes.cameras:look_at",
]


def find(reference):
    module, _, name = reference.partition(":")
    return reduce(getattr, name.split("."), importlib.import_module(module))


def parameters(function):
    """Each public parameter, with a `=` behind it if it may be left out."""
    found = inspect.signature(function).parameters.values()
    is_optional = {p.name: p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in found}
    return [name + ("=" if optional else "") for name, optional in is_optional.items() if not name.startswith("_")]


def signatures():
    names = [f"accel_train:{name}" for name in accel_train.__all__ if name not in ("Media", "UserError")]
    for cls in ("Task", "Step", "Mesh"):
        methods = inspect.getmembers(getattr(accel_train, cls), inspect.isfunction)
        names += [f"accel_train:{cls}.{name}" for name, _ in methods if not name.startswith("_")]
    names += [f"accel_train.parts:{name}" for name in accel_train.parts.__all__]
    return {name: " ".join(parameters(find(name))) for name in names + DOCUMENTED}


def defaults(settings, prefix="--"):
    found = {}
    for field in dataclasses.fields(settings):
        flag, value = prefix + field.name.replace("_", "-"), getattr(settings, field.name)
        if not field.name.startswith("_"):
            found |= defaults(value, f"{flag}.") if dataclasses.is_dataclass(value) else {flag: repr(value)}
    return found


def flags():
    found = defaults(accel_train.Config())
    for recipe, name in RECIPES.items():
        found |= defaults(find(f"accel_train.recipes.{recipe}:{name}")(), f"{recipe} --task.")
    return found


if __name__ == "__main__":
    print(json.dumps({"names": accel_train.__all__, "signatures": signatures(), "flags": flags()}, indent=1))
