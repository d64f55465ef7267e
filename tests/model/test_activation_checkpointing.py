"""A module that keeps state gives the same gradients, and is left with the same state, when it is recomputed."""

import pytest
import torch
from torch import nn

from accel_train.model.activation_checkpointing import MOST_VALUES_KEPT, recompute_activations

LARGE = MOST_VALUES_KEPT + 1
STATES = {
    "list": (list, lambda held: held.append(1) or len(held)),
    "dict": (dict, lambda held: held.setdefault(len(held), len(held) + 1)),
    "generator": (lambda: torch.Generator().manual_seed(0), lambda held: torch.rand(2, generator=held)),
    "large constant": (lambda: torch.full([LARGE], 2.0), lambda held: held[:2].clone()),
    "large counter": (lambda: torch.zeros(LARGE), lambda held: held.add_(1)[:2].clone()),
}


class Stateful(nn.Module):
    def __init__(self, held, next_factor):
        super().__init__()
        self.weight, self.held, self.next_factor = nn.Parameter(torch.tensor([0.3, 0.7])), held, next_factor

    def forward(self, x):
        return (x * self.weight * self.next_factor(self.held)).sin()


@pytest.mark.parametrize("kind", STATES)
def test_second_pass_finds_the_state_of_the_first_and_leaves_none(kind):
    def gradients(patterns):
        make, next_factor = STATES[kind]
        model = nn.Sequential(Stateful(make(), next_factor))
        recompute_activations(model, patterns)
        return [torch.autograd.grad(model(torch.ones(2)).sum(), model[0].weight) for _ in range(3)]

    torch.testing.assert_close(gradients(["0"]), gradients([]), rtol=0, atol=0)


def test_function_and_object_that_cannot_be_copied_reach_the_second_pass_themselves():
    given = []

    class Block(nn.Linear):
        def forward(self, x, activation, options):
            given.append((activation, options))
            return activation(super().forward(x))

    model, options = nn.Sequential(Block(2, 2)), range(3)
    recompute_activations(model, ["0"])
    model[0](torch.ones(2), torch.sin, options=options).sum().backward()
    assert given == [(torch.sin, options)] * 2
