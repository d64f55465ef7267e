"""Values of settings, between their types, a config file and the command line."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from launching import fit
from tasks import Regression

from accel_train import Config, UserError, configure
from accel_train.commands.flags import parse_command
from accel_train.config import Schedule
from accel_train.config.feedback import Feedback
from accel_train.config.layers import describe
from accel_train.config.schema import called


@pytest.fixture
def from_file(tmp_path):
    def parse(text):
        (tmp_path / "c.yaml").write_text(text)
        return parse_command(["--config", str(tmp_path / "c.yaml")], Regression)[1]

    return parse


def test_file_with_only_a_comment_changes_nothing(from_file):
    assert from_file("# steps: 5") == Config()


@pytest.mark.parametrize("word", ["12:30", "007", "1.10", "2024", "2024-05-01"])
def test_name_or_path_that_looks_like_a_number_stays_as_written(from_file, word):
    config = from_file(f"note: {word}\nout: {word}\ninit_from: {word}")
    assert config.note == word
    assert config.out == config.init_from == Path(word)


def test_list_in_place_of_a_path_is_named(from_file):
    with pytest.raises(UserError, match=r"c\.yaml: --out takes Path"):
        from_file("out: [a, b]")


def test_options_without_a_type_get_plain_numbers(from_file):
    inner = from_file("optim: {options: {inner: {eps: 1e-3, count: 010}}}").optim.options["inner"]
    assert inner == {"eps": 0.001, "count": 10}
    assert [type(value) for value in inner.values()] == [float, int]


def test_schedule_may_be_given_as_an_object():
    as_object = configure(Regression(), loss_schedules={"mse": Schedule("cosine", final=0.5)})
    assert as_object == configure(Regression(), loss_schedules={"mse": "cosine,final=0.5"})


@dataclass
class Holding(Regression):
    classes: set[int] = field(default_factory=set)
    table: object = None


def test_set_is_stored_in_order():
    assert describe(Holding(classes={8, 1}), Config())["task"]["classes"] == [1, 8]


def test_resume_notices_one_changed_value_of_a_large_tensor(out):
    table = torch.ones(2000, dtype=torch.bfloat16)
    fit(Holding(table=table), out, steps=1)
    fit(Holding(table=table.clone()), out, steps=2)
    table[1234] = 2
    with pytest.raises(UserError, match=r"--task\.table, which is hidden, has another value"):
        fit(Holding(table=table), out, steps=3)


@dataclass(frozen=True)
class OwnConfig(Config):
    noise: float = 0.0


def test_loop_has_its_own_flags_when_its_annotations_are_strings():
    def loop(task, config: "OwnConfig"):
        yield

    assert configure(Regression(), loop, noise=2) == OwnConfig(noise=2.0)


def test_copy_of_a_config_reports_to_the_same_caller():
    feedback = Feedback()
    assert copy.deepcopy(called(Config(), feedback=feedback))._call.feedback is feedback
