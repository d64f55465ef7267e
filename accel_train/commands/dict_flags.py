"""Flags that take names with values, like `--loss-weights mse 1 psnr 0`."""

import dataclasses
from typing import Any

import tyro

from accel_train.config.conversion import flatten, parse_value, to_plain


def pairs_registry() -> tyro.constructors.ConstructorRegistry:
    """A dict is one flag with pairs. Left alone, tyro would make a flag of each key of its default."""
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
        if info.type_origin is not dict:
            return None
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs="*",
            metavar="[NAME VALUE ...]",
            instance_from_str=from_words,
            is_instance=lambda value: isinstance(value, dict),
            str_from_instance=lambda value: [word for k, v in value.items() for word in (str(k), _inline(v))],
        )

    return registry


def _inline(value: Any) -> str:
    plain = to_plain(value)
    if dataclasses.is_dataclass(value):
        plain = {key: item for key, item in plain.items() if item != to_plain(getattr(type(value), key))}
    return ",".join(f"{key}={item}" for key, item in flatten(plain).items()) if isinstance(plain, dict) else str(plain)
