"""Teach tyro our values: numbers like `1e3`, and names with values like `--loss-weights mse 1 psnr 0`."""

import dataclasses
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import tyro

from accel_train.base.errors import UserError
from accel_train.config.conversion import flatten, from_plain, parse_value, to_plain


def value_rules() -> tyro.constructors.ConstructorRegistry:
    registry = tyro.constructors.ConstructorRegistry()

    def from_word(word: str, name: str) -> Any:
        is_text = "=" in word or (word[:1].isalpha() and word.lower() not in ("true", "false"))
        return word if is_text else parse_value(word, name)

    def from_words(words: list[str]) -> dict[str, Any]:
        if len(words) % 2:
            raise ValueError(f"expected pairs of a name and a value, but got {' '.join(words)}")
        return {name: from_word(word, name) for name, word in zip(words[::2], words[1::2], strict=True)}

    @registry.primitive_rule
    def pairs(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec[Any] | None:
        """A dict is one flag with pairs. Left alone, tyro would make a flag of each key of its default."""
        if info.type_origin is not dict:
            return None
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs="*",
            metavar="[NAME VALUE ...]",
            instance_from_str=from_words,
            is_instance=lambda value: isinstance(value, dict),
            str_from_instance=as_words,
        )

    @registry.primitive_rule
    def numbers(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec[Any] | None:
        """Read as in a config file."""
        options = get_args(info.type) if info.type_origin in (Union, UnionType) else (info.type,)
        are_words = all(kind in (int, float, str, NoneType) or get_origin(kind) is Literal for kind in options)
        if not (are_words and (int in options or float in options)):
            return None
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs=1,
            metavar="N",
            instance_from_str=lambda words: _first_that_fits(options, words[0]),
            is_instance=lambda value: True,
            str_from_instance=lambda value: [str(value)],
        )

    return registry


def _first_that_fits(options: tuple[Any, ...], word: str) -> Any:
    if word == "None" and NoneType in options:
        return None
    for kind in options:
        with suppress(UserError):
            return from_plain(kind, word, "")
    choices = [str(choice) for kind in options for choice in get_args(kind)]
    if NoneType in options:
        choices.append("None")
    raise ValueError(
        f"it takes {' or '.join(['a number' if float in options else 'a whole number', *choices])}, not {word!r}."
    )


def as_words(value: Any) -> list[str]:
    """The value as it would be typed after its flag."""
    if isinstance(value, dict):
        return [word for name, item in value.items() for word in (str(name), _inline(item))]
    return list(map(_inline, value)) if isinstance(value, list | tuple) else [_inline(value)]


def _inline(value: Any) -> str:
    plain = to_plain(value)
    if dataclasses.is_dataclass(value):
        defaults = {field.name: to_plain(field.default) for field in dataclasses.fields(value)}
        plain = {key: item for key, item in plain.items() if item != defaults[key]}
    return ",".join(f"{key}={item}" for key, item in flatten(plain).items()) if isinstance(plain, dict) else str(plain)
