"""A rollback sees every change that forward passes made to the buffers or to the task's state."""

import pytest
import torch
from tasks import task_with
from torch import nn

from accel_train.model.buffer_rollback import BufferRollback


@pytest.mark.parametrize(
    ("change", "has_changed"),
    [
        (lambda state: None, False),
        (lambda state: state.update(stage="late"), True),
        (lambda state: state["centres"][1000].add_(1), True),
        (lambda state: state["centres"].add_(1e-6), True),
    ],
    ids=["nothing", "the text", "one value of many", "a small amount"],
)
def test_change_in_a_state_with_texts_is_seen(change, has_changed):
    state = {"stage": "early", "centres": torch.full((2000,), 0.5)}
    rollback = BufferRollback(task_with(state_dict=lambda _: state), nn.Identity())
    rollback.take()
    change(state)
    assert rollback.has_task_changed() == has_changed


@pytest.mark.parametrize("replacement", [None, torch.zeros(3), torch.zeros(2, dtype=torch.int64)])
def test_buffer_that_was_replaced_by_another_kind_is_named_and_put_back(replacement):
    model = nn.Sequential(nn.BatchNorm1d(2))
    rollback = BufferRollback(task_with(), model)
    rollback.take()
    model[0].running_mean = replacement
    assert rollback.changed() == ["0.running_mean"]
    rollback.restore()
    torch.testing.assert_close(model[0].running_mean, torch.zeros(2))
