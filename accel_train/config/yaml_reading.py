"""YAML as people mean it, and within limits."""

import re
from typing import Any

import yaml

MAX_DEPTH, MAX_VALUES = 32, 200_000
INT, FLOAT, TIME = (f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "timestamp"))


class Spelt:
    """A number that remembers how it was written: for a name or a path, `007` and `1.10` are not 7 and 1.1."""

    text: str


class SpeltInt(Spelt, int):
    pass


class SpeltFloat(Spelt, float):
    pass


def as_written(value: Any) -> str:
    return value.text if isinstance(value, Spelt) else str(value)


def unspelt(value: Any) -> Any:
    """With plain numbers throughout."""
    if isinstance(value, Spelt):
        return int(value) if isinstance(value, int) else float(value)  # type: ignore[arg-type]
    if type(value) is dict:
        return {unspelt(key): unspelt(item) for key, item in value.items()}
    return [unspelt(item) for item in value] if type(value) is list else value


class SettingsLoader(yaml.SafeLoader):
    """Numbers are decimal, 1e-3 is one, and dates are text. A key that is given twice is refused."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth = 0
        self._sizes: dict[int, tuple[int, int]] = {}
        """For each finished node: how many values it stands for with its aliases written out, and how deep."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        node: Any = super().compose_node(parent, index) if self._depth <= MAX_DEPTH else None
        if is_alias and node and id(node) not in self._sizes:
            raise yaml.MarkedYAMLError(problem="an alias lies within itself", problem_mark=mark)
        if node and not is_alias:
            inner = [] if isinstance(node, yaml.ScalarNode) else node.value
            sizes = [self._sizes[id(n)] for each in inner for n in (each if isinstance(each, tuple) else [each])]
            self._sizes[id(node)] = 1 + sum(size for size, _ in sizes), 1 + max((deep for _, deep in sizes), default=0)
        self._depth -= 1
        if not node or self._sizes[id(node)][0] > MAX_VALUES or self._sizes[id(node)][1] > MAX_DEPTH:
            problem = f"it has over {MAX_DEPTH} levels or over {MAX_VALUES:,} values, which are the limits"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        text: str = node.value
        if ":" in text or len(text) > 1000:  # YAML 1.1 reads 12:30 as 750
            return text
        number: Any
        if node.tag == FLOAT:
            number = SpeltFloat(self.construct_yaml_float(node))
        else:
            is_decimal = re.fullmatch(r"[-+]?[\d_]+", text)
            number = SpeltInt(text.replace("_", "") if is_decimal else self.construct_yaml_int(node))
        number.text = text
        return unspelt(number) if repr(unspelt(number)) == text else number


SettingsLoader.add_implicit_resolver(FLOAT, re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789"))
SettingsLoader.add_constructor(INT, SettingsLoader.construct_number)
SettingsLoader.add_constructor(FLOAT, SettingsLoader.construct_number)
SettingsLoader.add_constructor(TIME, lambda _, node: node.value)
