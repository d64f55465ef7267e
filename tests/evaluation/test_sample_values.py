"""The forms in which a task may give one value per sample."""

import numpy as np
import pytest
import torch

from accel_train.evaluation.sample_values import per_sample


@pytest.mark.parametrize("values", [[0.5, 2], (0.5, 2), np.array([0.5, 2])])
def test_plain_numbers_become_a_tensor(values):
    assert per_sample("metrics", {"error": values}, 2)["error"].equal(torch.tensor([0.5, 2], dtype=torch.float64))
