"""Each example of the docs ends where its library's plain loop does, and keeps every promise."""

import copy
import runpy
from dataclasses import dataclass

import plain_loops
import pytest
import torch
from launching import ROOT, Job, assert_close, assert_same_run, on_gpu, results, train, weights, words
from plain_loops import STEPS

import accel_train
from accel_train.commands.check import check
from accel_train.commands.flags import parse_command

EXAMPLES = ROOT / "docs" / "examples"


@dataclass(frozen=True)
class Example:
    reference: str
    plain: object
    flags: str = ""
    tolerance: float = 1e-5

    def words(self, hub):
        return f"{EXAMPLES}/{self.reference}", f"{self.flags.format(hub=hub)} --steps {STEPS} --log.every 1"


LORA = "--task.pretrained {hub}/causal --task.text {hub}/text.txt --task.context 8"
SUITE = {
    "backbone": Example("backbone.py", plain_loops.backbone, "--task.pretrained {hub}/encoder"),
    "seq2seq": Example("seq2seq.py", plain_loops.seq2seq, "--task.pretrained {hub}/seq2seq"),
    "lora": Example("lora.py", plain_loops.lora, LORA),
    "diffusion": Example("diffusion.py", plain_loops.diffusion),
    "torchmetrics from values": Example("metric_objects.py:FromValues", plain_loops.metric_objects),
    "torchmetrics updated": Example("metric_objects.py:Updated", plain_loops.metric_objects),
    "schedulefree": Example("schedule_free.py", plain_loops.schedule_free),
    "schedulers": Example("torch_schedulers.py:PerOptimizer", plain_loops.per_optimizer),
    "plateau": Example("torch_schedulers.py:OnPlateau", plain_loops.on_plateau),
    "lbfgs": Example("lbfgs.py", plain_loops.lbfgs),
    "quantisation": Example("quantisation.py", plain_loops.quantisation),
    "clip": Example("clip.py", plain_loops.clip),
    "dino": Example("dino.py", plain_loops.dino),
    "wgan": Example("wgan.py", plain_loops.wgan),
    "image budget": Example("image_budget.py", plain_loops.image_budget),
}
OBSERVING = Example("quantisation.py", plain_loops.quantisation, "--task.observe-every-batch --eval.at-start")
each_example = pytest.mark.parametrize("example", SUITE.values(), ids=SUITE)


def replayed(seen):
    for batch, generator in seen:
        torch.set_rng_state(generator)
        yield batch


@pytest.mark.parametrize("example", [*SUITE.values(), OBSERVING], ids=[*SUITE, "quantisation observing"])
def test_task_ends_where_the_plain_loop_does_and_reloads(example, hub, out, capsys):
    reference, flags = example.words(hub)
    task, config = parse_command(words(reference, out, flags), "radiance")
    plain_task, seen, built = copy.deepcopy(task), [], []
    build_data = task.build_data
    task.build_data = lambda: built.append(build_data()) or built[0]
    task.augment_batch = lambda batch, _: seen.append((copy.deepcopy(batch), torch.get_rng_state())) or batch
    list(accel_train.run(task, config))
    assert "Warning:" not in capsys.readouterr().err.replace("UserWarning:", "")

    plain_task.build_data()
    torch.manual_seed(0)
    model = plain_task.build_model()
    start = copy.deepcopy(model.state_dict())
    metrics = example.plain(plain_task, model, built[0], replayed(seen))
    assert {name: results(out)[name] for name in metrics} == pytest.approx(
        {name: float(torch.as_tensor(value).detach()) for name, value in metrics.items()}, abs=example.tolerance
    )
    reloaded = accel_train.load_model(out, type(task)).state_dict()
    assert_close(reloaded, model.state_dict(), example.tolerance)
    moved = [
        (value - start[name]).abs().max()
        for name, value in reloaded.items()
        if value.is_floating_point() and value.shape == start[name].shape
    ]
    assert max(moved) > 50 * example.tolerance


@each_example
def test_task_survives_a_kill_and_a_split(example, hub, tmp_path):
    reference, flags = example.words(hub)
    flags += " --micro-batches 4 --checkpoint.every 2 --eval.every 2"
    whole, killed, pair = train(reference, tmp_path / "whole", flags), tmp_path / "killed", tmp_path / "pair"
    assert (
        Job(reference, killed, flags, script=ROOT / "tests" / "train_until_step.py", env={"KILL_AFTER": 5})
        .wait()
        .status
        == -9
    )
    assert_same_run(train(reference, killed, flags), whole)
    Job(reference, pair, flags, processes=2).succeed()
    assert_close(pair, whole, example.tolerance)
    assert results(pair) == pytest.approx(results(whole), rel=1e-3, abs=example.tolerance)


@each_example
def test_task_passes_check(example, hub):
    findings = list(check([example.words(hub)[0], *example.flags.format(hub=hub).split()]))
    assert len(findings) == 8, findings
    assert all(finding.verdict == "ok" for finding in findings), findings


def test_check_names_observers_that_follow_each_micro_batch(hub):
    faults = [f for f in check([OBSERVING.words(hub)[0], "--task.observe-every-batch"]) if f.verdict == "FAULT"]
    assert "process count" in [fault.topic for fault in faults]
    assert "activation_post_process" in " ".join(fault.text for fault in faults)


def test_adapter_is_small_and_loads_with_peft(hub, out):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    reference, flags = SUITE["lora"].words(hub)
    train(reference, out, f"{flags} --eval.best val/loss")
    for file in ("model.safetensors", "best.safetensors", "checkpoints/step-00000008/model.safetensors"):
        assert all("lora_" in name for name in weights(out, file))
    base = AutoModelForCausalLM.from_pretrained(hub / "causal", dtype=torch.bfloat16)
    ours = accel_train.load_model(out, runpy.run_path(EXAMPLES / "lora.py")["Lora"])
    assert_close(PeftModel.from_pretrained(base, out / "adapter").state_dict(), ours.state_dict(), tolerance=0)
    train(reference, out, "--eval-only")
    assert results(out / "eval")["val/loss"] == results(out)["val/loss"]


def test_optuna_prunes_the_same_trials_as_with_a_plain_loop(tmp_path, monkeypatch):
    import optuna

    monkeypatch.syspath_prepend(EXAMPLES)
    sweep, seen, built = runpy.run_path(EXAMPLES / "sweep.py"), [], []
    blobs = sweep["Blobs"]
    build_data = blobs.build_data
    monkeypatch.setattr(blobs, "build_data", lambda task: built.append(build_data(task)) or built[-1])
    monkeypatch.setattr(blobs, "augment_batch", lambda _, batch, __: seen.append(batch) or batch)
    ours = sweep["make_study"]()
    ours.optimize(lambda trial: sweep["objective"](trial, tmp_path), n_trials=8)

    def plain(trial):
        torch.manual_seed(0)
        model = blobs(width=trial.suggest_int("width", 4, 32)).build_model()
        optimizer = torch.optim.AdamW(
            model.parameters(), trial.suggest_float("lr", 1e-4, 0.3, log=True), weight_decay=0
        )
        for start in range(0, 40, 10):
            plain_loops.classify(model, seen[start : start + 10], [optimizer])
            trial.report(loss := plain_loops.validation_loss(model, built[0])["val/loss"].item(), start + 10)
            if trial.should_prune():
                raise optuna.TrialPruned
        return loss

    theirs = sweep["make_study"]()
    theirs.optimize(plain, n_trials=8)
    assert [trial.state for trial in ours.trials] == [trial.state for trial in theirs.trials]
    assert {trial.state.name for trial in ours.trials} == {"COMPLETE", "PRUNED"}
    for first, second in zip(ours.trials, theirs.trials, strict=True):
        assert first.intermediate_values == pytest.approx(second.intermediate_values, abs=1e-4)
        assert first.value == pytest.approx(second.value, abs=1e-4)


@each_example
def test_task_survives_a_kill_and_a_split_on_the_device(example, hub, tmp_path):
    reference, flags = example.words(hub)
    flags += " --micro-batches 2 --checkpoint.every 2 --eval.every 4 --deterministic"
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert "on cuda" in Job(reference, whole, flags, env=on_gpu()).succeed().output
    Job(reference, killed, flags, script=ROOT / "tests" / "train_until_step.py", env=on_gpu(KILL_AFTER=5)).fail()
    processes = 1 if torch.cuda.device_count() == 1 else 2  # on one GPU, NCCL's start would take most of the time
    assert "Resuming" in Job(reference, killed, flags, processes, env=on_gpu()).succeed().output
    assert_close(killed, whole, example.tolerance)
