"""What the notes of two launches show to be the first difference."""

import pytest

from accel_train.lifecycle.comparison import EXACT, Strictness, first_difference


def tensors(bits):
    return {"head": {"bits": bits, "values": [1.0]}}


NOTE = {
    "step": 5,
    "batches": [],
    "rates": {"lr": 0.1},
    "terms": {"mse": 2.0},
    "gradient_norm": 1.0,
    "before": {"head": [0.9]},
    "weights": tensors(1),
    "buffers": tensors(1),
    "ema": tensors(1),
}


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"terms": {"mse": 2.0, "size": 1.0}}, "the loss term size is new"),
        ({"terms": {}}, "the loss term mse is missing"),
        ({"buffers": tensors(2), "ema": tensors(2)}, "the buffers are others (head)"),
        ({"ema": tensors(2)}, "the EMA is another (head)"),
    ],
)
def test_first_difference_is_named(change, text):
    assert str(first_difference(NOTE, NOTE | change, EXACT)) == f"in step 5, {text}"


def test_other_bits_are_no_difference_where_rounding_may_differ():
    rounded = NOTE | {"weights": tensors(2), "buffers": tensors(2), "ema": tensors(2)}
    assert first_difference(NOTE, rounded, Strictness(1e-3, 1e-3, 1e-3)) is None
