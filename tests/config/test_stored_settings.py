"""A task is built again from stored settings that hide some of its fields."""

import copy
from dataclasses import dataclass, field

import pytest
from tasks import Regression

from accel_train import UserError
from accel_train.config.privacy import HIDDEN
from accel_train.config.stored_settings import build_stored_task


@dataclass
class Guarded(Regression):
    password: str = field(kw_only=True)
    api_key: str = "made-up"


@pytest.mark.parametrize("name", ["password", "api_key"])
def test_hidden_field_that_no_hash_vouches_for_is_refused_at_its_first_use(name):
    stored = {"width": 3, "password": "", "api_key": ""} | {name: HIDDEN}
    task = copy.deepcopy(build_stored_task(Guarded, stored, hashes=None, is_older=False))
    assert task.width == 3
    with pytest.raises(UserError, match=rf"Guarded\.{name} is needed"):
        getattr(task, name).strip()


def test_older_run_takes_the_default_of_a_hidden_field_and_says_so(caplog):
    task = build_stored_task(Guarded, {"password": "", "api_key": HIDDEN}, hashes=None, is_older=True)
    assert task.api_key == "made-up"
    assert "hides the value of api_key" in caplog.text
