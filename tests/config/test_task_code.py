"""An edit is seen however the task's code is wrapped, and a docstring is none."""

import textwrap

import pytest

from accel_train.config.task_code import TaskCode

TASK = """
import functools, dataclasses, torch, accel_train
{outside}

@dataclasses.dataclass
class Edited(accel_train.Task):
{inside}

    def losses(self, model, batch, progress):
        return {use}
"""


def source_of(outside="", inside="", use="self.gain"):
    return TASK.format(outside=outside, inside=textwrap.indent(inside, "    "), use=use)


def typed_in(source):
    """As in a notebook, where no file holds the code."""
    namespace = {"__name__": "__main__"}
    exec(compile(source, "<cell>", "exec"), namespace)
    return TaskCode(namespace["Edited"]()).checksums()


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (source_of(inside="@property\ndef gain(self): return 1.5"), "Edited.gain"),
        (source_of(inside="@functools.cached_property\ndef gain(self): return 1.5"), "Edited.gain"),
        (source_of(inside="@staticmethod\ndef gain(): return 1.5"), "Edited.gain"),
        (source_of(inside="@classmethod\ndef gain(cls): return 1.5"), "Edited.gain"),
        (source_of("def scale(x): return 1.5 * x\ngain = functools.partial(scale, 1)", use="gain()"), "scale"),
        (source_of("GAIN = 1.5", use="GAIN"), "GAIN"),
    ],
    ids=["property", "cached property", "static method", "class method", "partial", "constant"],
)
def test_edit_is_seen_and_named(source, name):
    before, after = typed_in(source), typed_in(source.replace("1.5", "2.5"))
    assert typed_in(source) == before
    assert [key for key in before if before[key] != after[key]] == [name]


def test_docstring_of_a_class_within_a_function_is_no_edit():
    source = source_of(inside='def gain(self):\n    class Inner:\n        "One."\n    return Inner')
    assert typed_in(source) == typed_in(source.replace("One.", "Another."))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_edit_of_a_scripted_function_is_seen(tmp_path):
    source = source_of("@torch.jit.script\ndef scale(x): return 1.5 * x", use="scale(batch)")
    found = []
    for number, text in enumerate([source, source, source.replace("1.5", "2.5")]):
        (file := tmp_path / f"task_{number}.py").write_text(text)
        namespace = {"__name__": "__main__"}
        exec(compile(text, file, "exec"), namespace)
        found.append(TaskCode(namespace["Edited"]()).checksums()["scale"])
    assert found[0] == found[1] != found[2]


def test_file_that_is_half_edited_does_not_end_the_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "half_edited.py").write_text("def gain(:")
    assert "half_edited.py" in typed_in(source_of(inside="def gain(self): import half_edited"))
