"""The code that a task runs: its class, and the user's functions, classes and constants that those lead to.

Functions are read from their bytecode, which is what really runs, is there in a notebook too, and has no comments.
Constants are read from their assignments, since a value may come from the environment or be changed by training.
"""

import ast
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import inspect
import itertools
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from accel_train.task import Task

WITHOUT_EFFECT = (
    *("visualize", "export_files", "export_evaluation", "predict_outputs", "render_view", "viewpoints"),
    "default_settings",  # what it returns is compared with the other settings
)
"""The methods that change neither the weights nor the metrics."""
PACKAGE = Path(__file__).parents[1]
LIBRARIES = [PACKAGE, Path(sysconfig.get_path("stdlib"))]
CHANGING_METHODS = ("update", "append", "extend", "insert", "add", "setdefault", "pop", "remove", "sort", "reverse")
MOST_ITEMS = 1000
"""Of a list or dict that is searched for functions and classes."""


class TaskCode:
    """All that the named methods of a task lead to. Without names: all that can change its weights or metrics."""

    def __init__(self, task: Task, methods: Iterable[str] | None = None, with_recipes: bool = False) -> None:
        self.files: set[Path] = set()
        self.names: set[str] = set()
        """Every attribute and global that the code uses."""
        self.strings: set[str] = set()
        """Every string in it, other than as the key of a lookup."""
        self._texts: dict[str, set[str]] = defaultdict(set)
        self._seen: dict[Any, Any] = {}
        self._cls = type(task)
        self._files_of_user: dict[str | None, bool] = {}
        self._own_folders = [PACKAGE / "recipes"] if with_recipes else []
        package = sys.modules.get(self._cls.__module__.partition(".")[0])
        if package and package.__name__ != "accel_train":  # the user's, even if it is installed like a library
            self._own_folders += map(Path, getattr(package, "__path__", None) or [getattr(package, "__file__", "<")])

        pending, done = set(self._with_effect(task) if methods is None else methods), set()
        while pending:
            for cls in self._cls.__mro__:
                self._read_class(cls, pending)
            for field in dataclasses.fields(task):  # type: ignore[arg-type]
                self._visit(getattr(task, field.name, None))
            done |= pending
            pending = self.names.intersection(dir(self._cls)) - done

    def _with_effect(self, task: Task) -> set[str]:
        """A helper counts, since a copied loop may call it, unless it is there for a method without effect."""
        of_pictures = TaskCode(task, WITHOUT_EFFECT).names.difference(vars(Task))
        return set(dir(self._cls)).difference(WITHOUT_EFFECT, of_pictures)

    def checksums(self) -> dict[str, str]:
        """For each function, class and constant by its name, which stays when its file moves."""
        joined = {name: "\n".join(sorted(texts)).encode(errors="replace") for name, texts in self._texts.items()}
        return {name: hashlib.sha256(joined[name]).hexdigest()[:12] for name in sorted(joined)}

    def _is_users(self, file: str | None) -> bool:
        if file not in self._files_of_user:
            self._files_of_user[file] = self._is_file_of_user(file)
        return self._files_of_user[file]

    def _is_file_of_user(self, file: str | None) -> bool:
        if file is None or str(file).startswith("<frozen"):
            return False
        path = Path(file)
        if any(path.is_relative_to(folder) for folder in self._own_folders):
            return True
        is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
        return not is_installed and not any(path.is_relative_to(folder) for folder in LIBRARIES)

    def _is_new(self, key: Any, value: Any = None) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value  # kept alive, or another object could get its id
        return is_new

    def _visit(self, value: Any) -> None:
        if _is_plain(value) or isinstance(value, ModuleType) or not self._is_new(id(value), value):
            return
        if isinstance(value, FunctionType):
            self._read_function(value)
        elif isinstance(value, torch.jit.ScriptFunction):
            self._texts[str(value.name)].add(re.sub(r"___torch_mangle_\d+\.", "", str(value.code)))
        elif isinstance(value, type):
            if value not in self._cls.__mro__:
                for cls in value.__mro__:
                    self._read_class(cls, vars(cls))
        elif not isinstance(value, Task):
            self._visit(type(value))
        for inner in _wrapped_in(value):
            self._visit(inner)

    def _read_class(self, cls: type, names: Collection[str]) -> None:
        module = sys.modules.get(cls.__module__)
        file = getattr(module, "__file__", None)
        if not (self._is_users(file) or module is None or cls.__module__ == "__main__"):
            return
        if cls not in self._cls.__mro__:
            self._texts[cls.__qualname__].add(repr([base.__name__ for base in cls.__bases__]))
        # Not `__dataclass_fields__`: that lists class variables too, which are no settings.
        has_settings = cls in self._cls.__mro__ and dataclasses.is_dataclass(cls)
        settings = {field.name for field in dataclasses.fields(cls)} if has_settings else set()
        for name, member in list(vars(cls).items()):
            if name not in names or name in settings or _is_generated(cls, name, member):
                continue
            self._read_constant(f"{cls.__qualname__}.{name}", member, vars(module) if module else {})
            self._visit(member)

    def _read_function(self, function: FunctionType) -> None:
        if not self._is_users(function.__code__.co_filename):
            return
        self._note_file(function.__code__.co_filename)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        names: set[str] = set()
        text = self._text_of(function.__code__, names, function.__globals__)
        self._texts[function.__qualname__].add(text + repr([value for value in defaults if _is_plain(value)]))
        self.names |= names
        for value in defaults:
            self._visit(value)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is still empty
                self._visit(cell.cell_contents)
        for name in _globals_of(function.__code__):
            self._follow(name, function.__globals__, names)

    def _text_of(self, code: CodeType, names: set[str], namespace: Mapping[str, Any]) -> str:
        """Its instructions, without what moves when a docstring or a line break is added."""
        kept = _instructions_of(code)
        names.update(code.co_names)
        lines = [repr(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])]
        for instruction, following in itertools.pairwise([*kept, kept[0]]):
            value = instruction.argval
            if following.opname == "STORE_NAME" and following.argval in ("__doc__", "__firstlineno__"):
                continue
            if instruction.opcode in dis.hasjrel:
                value = sum(other.offset < value for other in kept)
            elif isinstance(value, CodeType):
                value = self._text_of(value, names, namespace)
            elif instruction.opname == "IMPORT_NAME":
                self._read_import(value, namespace)
            elif instruction.opcode in dis.hasconst and following.opname != "BINARY_SUBSCR":
                items = value if isinstance(value, tuple | frozenset) else [value]
                self.strings.update(item for item in items if isinstance(item, str))
            shown = sorted(map(repr, value)) if isinstance(value, frozenset) else value
            lines.append(f"{instruction.opname} {shown!r}")
        return "\n".join(lines)

    def _follow(self, name: str, namespace: Mapping[str, Any], attributes: Collection[str]) -> None:
        """A global. Of a module, only the attributes count that are named beside it."""
        if name not in namespace or name.startswith("__"):
            return
        value = namespace[name]
        if not isinstance(value, ModuleType):
            self._read_constant(name, value, namespace)
            self._visit(value)
        elif self._is_users(_place_of(value)):
            for attribute in attributes:
                if self._is_new((value, attribute, frozenset(attributes))):
                    self._follow(attribute, vars(value), attributes)

    def _read_constant(self, name: str, value: Any, namespace: Mapping[str, Any]) -> None:
        file = namespace.get("__file__")
        if not self._is_new((id(namespace), name), namespace):
            return
        if not (file and Path(file).is_file()):
            if _is_plain(value):
                self._texts[name].add(repr(value))
            return
        bindings = _bindings_in(Path(file).read_bytes()) if self._is_users(file) else {}
        for statement in bindings.get(name) or bindings.get("*", []):
            if isinstance(statement, ast.ImportFrom):
                written = "." * statement.level + (statement.module or "")
                source = sys.modules.get(importlib.util.resolve_name(written, namespace.get("__package__")))
                original = next((each.name for each in statement.names if (each.asname or each.name) == name), name)
                self._follow(original, vars(source) if source else {}, ())
                continue
            self._note_file(file)
            self._texts[name].add(ast.unparse(statement))
            nodes = list(ast.walk(statement))
            self.strings.update(n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
            attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
            for used in {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}:
                self._follow(used, namespace, attributes)

    def _read_import(self, module: str, namespace: Mapping[str, Any]) -> None:
        """One inside a function may not have run yet, so its whole file counts, and is not imported here."""
        candidates = [Path(folder or ".") for folder in sys.path]
        if file := namespace.get("__file__"):
            candidates.append(Path(file).parent)
        for folder in candidates:
            path = folder.joinpath(*module.split("."))
            found = next((p for p in (Path(f"{path}.py"), path / "__init__.py") if module and p.is_file()), None)
            if found:
                if self._is_users(str(found.resolve())):
                    self._note_file(str(found))
                    self._texts[f"{module}.py"].add(ast.unparse(_parsed(found.read_bytes())))
                return

    def _note_file(self, file: str) -> None:
        if Path(file).is_file():
            self.files.add(Path(file).resolve())


@functools.lru_cache(maxsize=1024)
def _instructions_of(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in ("NOP", "EXTENDED_ARG")]


def _globals_of(code: CodeType) -> Iterator[str]:
    for instruction in _instructions_of(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _globals_of(instruction.argval)


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, complex, str, bytes)


def _is_generated(cls: type, name: str, member: Any) -> bool:
    if not name.startswith("__"):
        return False
    if not isinstance(member, FunctionType) or name.startswith("__annotate"):
        return True
    is_typed_in = inspect.unwrap(member).__code__.co_filename.startswith("<")
    return dataclasses.is_dataclass(cls) and is_typed_in and name in ("__init__", "__repr__", "__eq__", "__hash__")


def _wrapped_in(value: Any) -> list[Any]:
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return [value.__func__]
    if type(value) in (dict, list, tuple):
        items = itertools.islice(value.values() if type(value) is dict else value, MOST_ITEMS)
        return [item for item in items if callable(item)]
    return [inspect.getattr_static(value, "__wrapped__", None)]


def _place_of(module: ModuleType) -> str | None:
    """Its file, or the folder of a package without one."""
    return vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)


@functools.lru_cache(maxsize=64)
def _parsed(source: bytes) -> ast.Module:
    """Without docstrings. Empty for a file that is being edited, and is not valid Python just now."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.parse("")
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [s for s in body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]
    return tree


@functools.lru_cache(maxsize=64)
def _bindings_in(source: bytes) -> dict[str, list[ast.stmt]]:
    bindings = defaultdict(list)
    for name, statement in _bindings(_parsed(source), ""):
        bindings[name].append(statement)
    return dict(bindings)


def _bindings(node: ast.AST, prefix: str) -> Iterator[tuple[str, ast.stmt]]:
    """The statements outside functions that assign to a name, change what it holds, or import it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ImportFrom):
            yield from ((prefix + (alias.asname or alias.name), child) for alias in child.names)
        elif isinstance(child, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for target in child.targets if isinstance(child, ast.Assign) else [child.target]:
                yield from ((prefix + name.id, child) for name in ast.walk(target) if isinstance(name, ast.Name))
        elif isinstance(child, ast.Expr):
            match child.value:
                case ast.Call(ast.Attribute(ast.Name(name), method)) if method in CHANGING_METHODS:
                    yield prefix + name, child
        elif isinstance(child, ast.ClassDef):
            yield from _bindings(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            yield from _bindings(child, prefix)
