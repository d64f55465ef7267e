"""What makes a run faster or smaller must leave its result alone. The times themselves are in benchmarks/."""

import json
import shutil

import pytest
from launching import Job, assert_close, assert_same_run, steps, train

FLAGS = "--steps 12 --batch-size 16 --micro-batch-size 4 --ema-decay 0.9 --checkpoint.every 4"


def test_recomputed_activations_give_the_same_run_with_dropout_and_batch_norm(out, other):
    flags = f"{FLAGS} --task.dropout 0.3 --task.batch-norm"
    calls = []
    for step in steps("Growing", out, f"{flags} --recompute body blocks"):
        if step.step == 1:
            step.model.body[0].register_forward_pre_hook(lambda module, _: calls.append(module.training))
    assert calls.count(True) == 2 * 11 * 4
    assert_same_run(out, train("Growing", other, flags))


def test_compiled_and_recomputed_run_on_two_processes_resumes_and_exports(out, other):
    if not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    flags = f"{FLAGS} --compile --recompute blocks"
    Job("Masked", out, f"{flags} --steps 4", processes=2).succeed()
    Job("Masked", out, flags, processes=2).succeed()
    assert_close(out, train("Masked", other, FLAGS))


def test_gradients_are_reduced_once_per_step_whatever_the_accumulation(out, other):
    reductions = []
    for folder, micro in ((out, 8), (other, 2)):
        Job("Regression", folder, f"{FLAGS} --micro-batch-size {micro} --profile", processes=2).succeed()
        events = json.loads((folder / "logs" / "trace-0.json").read_text())["traceEvents"]
        reductions.append(sum(event.get("name") == "c10d::allreduce_" for event in events))
    # In each of the five traced steps: the gradients and DDP's map of used parameters; between them, the vote.
    assert reductions == [5 * 2 + 4] * 2
