"""The best model across launches."""

import shutil

import pytest
from launching import assert_close, results, train, weights

from accel_train import UserError

FLAGS = "--steps 4 --eval.every 1 --checkpoint.every 1 --checkpoint.keep 1"
CONSTANT = "--eval.best val/index --eval.direction min"
"""The first validation stays the best."""


@pytest.fixture
def stopped(out):
    return train("Measured", out, f"{FLAGS} {CONSTANT}", stop_at=2)


def test_damaged_best_file_is_rebuilt_from_its_checkpoint(stopped, capsys):
    (stopped / "best.safetensors").write_bytes(b"cut short")
    train("Measured", stopped, f"{FLAGS} {CONSTANT}")
    assert "Rebuilding it from its checkpoint" in capsys.readouterr().err
    assert_close(weights(stopped, "best.safetensors"), stopped / "checkpoints" / "step-00000001", tolerance=0)


def test_lost_best_weights_are_refused_until_the_search_may_start_again(stopped):
    (stopped / "best.safetensors").unlink()
    shutil.rmtree(stopped / "checkpoints" / "step-00000001")
    with pytest.raises(UserError, match="The best weights, of step 1, are lost"):
        train("Measured", stopped, f"{FLAGS} {CONSTANT}")
    assert results(train("Measured", stopped, f"{FLAGS} {CONSTANT} --accept-changes"))["best_step"] == 3


def test_search_starts_again_when_another_end_of_the_metric_is_watched(stopped):
    train("Measured", stopped, f"{FLAGS} --eval.best val/index --eval.direction max --accept-changes")
    assert results(stopped)["best_step"] == 3
