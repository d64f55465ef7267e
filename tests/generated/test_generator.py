"""The generator reaches every flag and method, and its laws can fail."""

import inspect
import itertools

import pytest

import accel_train
from accel_train.config.conversion import flag_types
from generated import habits
from generated.drawing import Draw, covering_draws, draw, pairs
from generated.laws import hold_to_the_laws
from generated.settings import DEFAULTS, METHODS_NOT_DRAWN, NOT_DRAWN, SETTINGS


def test_every_flag_is_drawn_or_has_a_reason():
    words = " ".join([*DEFAULTS.values(), *(setting.flags for setting in SETTINGS)]).split()
    drawn = {word.replace("--no-", "--").replace(".no-", ".") for word in words if word.startswith("--")}
    listed = {"--" + name.replace("_", "-") for names in NOT_DRAWN.values() for name in names.split()}
    assert drawn.isdisjoint(listed)
    assert drawn | listed == set(flag_types(accel_train.Config))


def test_every_method_of_a_task_is_drawn_or_has_a_reason():
    classes = [habits.Base, *(getattr(habits, habit.name) for habit in habits.HABITS)]
    methods = {name for name, member in vars(accel_train.Task).items() if inspect.isfunction(member)}
    assert methods - {name for cls in classes for name in vars(cls)} == METHODS_NOT_DRAWN


def test_few_draws_cover_every_pair():
    draws = [(str(drawn).split(), drawn.may_be_refused) for drawn in covering_draws()]
    covered = {(pair, is_refused) for names, is_refused in draws for pair in itertools.permutations(names, 2)}
    assert all((pair, alone.may_be_refused) in covered for pair, alone in pairs().items())


def test_at_most_one_draw_in_twenty_can_be_refused():
    draws = [draw(seed, *(["two"] if seed % 10 == 3 else [])) for seed in range(4000)]
    assert sum(drawn.may_be_refused for drawn in draws) <= len(draws) / 20


@pytest.mark.parametrize(
    ("names", "target", "law"),
    [
        ("TaskState", "generated.habits.TaskState.load_state_dict", "resumes_from_every_step"),
        ("ema", "accel_train.model.ema.Ema.update", "equals_a_plain_loop"),
        ("RunningBuffer recompute", "accel_train.model.activation_checkpointing._State._set", "neutral_settings"),
        ("TaskState", "accel_train.workflows.eval_only.load_stored_task_state", "repeats_its_numbers"),
    ],
)
def test_planted_fault_breaks_its_law(tmp_path, monkeypatch, names, target, law):
    monkeypatch.setattr(target, lambda *_: None)
    with pytest.raises(AssertionError) as broken:
        hold_to_the_laws(Draw.of(names), tmp_path)
    assert any(entry.name.startswith(law) for entry in broken.traceback)
