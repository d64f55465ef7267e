"""Every recipe under autocast, on its built-in input. Their other tests train in float32."""

import pytest
from device_runs import SMALL_RECIPES
from launching import assert_close, records, train
from safetensors.torch import load_file


def stored_weights(out):
    (file,) = out.rglob("checkpoints/step-00000004/model.safetensors")
    return load_file(file)


@pytest.mark.parametrize("recipe", SMALL_RECIPES)
def test_run_in_bf16_resumes_to_the_same_bits(out, other, recipe):
    flags = f"--precision bf16 --steps 40 --log.every 1 {SMALL_RECIPES[recipe]}"
    train(recipe, out, flags, stop_at=4)
    train(recipe, other, flags, stop_at=2)
    train(recipe, other, flags, stop_at=4)
    assert "Resuming from" in (other / "logs" / "process-0.log").read_text()
    assert_close(stored_weights(out), stored_weights(other), tolerance=0)
    assert records(out) == records(other)
