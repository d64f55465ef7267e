"""Stored optimizer state on its way back, for optimizers that are not torch's."""

import torch
from torch import nn, optim

from accel_train.optim.saved_state import pack, restore_groups_of_format_1, unpack


class Forgetful(optim.SGD):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for state in self.state.values():
            del state["scratch"]


def test_optimizer_may_drop_an_entry_as_it_loads():
    parameter = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    saved, loaded = Forgetful([parameter]), Forgetful([parameter])
    saved.state[parameter] = {"scratch": torch.zeros(2), "master": torch.full([2], 1.001)}
    unpack([loaded], {parameter: "weight"}, pack([saved], {parameter: "weight"}, [{}]))
    torch.testing.assert_close(loaded.state[parameter], {"master": torch.full([2], 1.001)}, rtol=0, atol=0)


def test_format_1_gives_running_values_back_to_other_optimizers_than_torchs_and_rates_to_none():
    members = [kind([nn.Parameter(torch.ones(1))], lr=0.1, momentum=0.5) for kind in (Forgetful, optim.SGD)]
    restore_groups_of_format_1(members, [{"lr": 0.7, "momentum": 0.9, "params": [number]} for number in range(2)])
    assert [member.param_groups[0]["momentum"] for member in members] == [0.9, 0.5]
    assert [member.param_groups[0]["lr"] for member in members] == [0.1, 0.1]
