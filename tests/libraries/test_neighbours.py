"""Folders that peft and transformers wrote, MLflow, and Accelerate's notebook launcher."""

import json
import subprocess
import sys

import pytest
import torch
from launching import ROOT, Job, curve, fit, free_port, results, weights
from tasks import Net, task_with

from accel_train import Data, UserError, load_model

STILL = {"steps": 1, "batch_size": 2, "optim": {"lr": 1e-12}}


def adapted(**options):
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(Net(), peft.LoraConfig(r=4, target_modules=["head"], **options))


@pytest.mark.parametrize("options", [{"lora_alpha": 32}, {"use_rslora": True}, {"init_lora_weights": "pissa"}])
def test_adapter_with_other_settings_is_refused_by_their_name(tmp_path, out, options):
    adapted(**options).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match=next(iter(options))):
        fit(task_with(build_model=lambda _: adapted()), out, init_from=tmp_path / "adapter", init_strict=False, **STILL)


def test_adapter_with_the_same_settings_loads(tmp_path, out):
    (given := adapted(init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    fit(task_with(build_model=lambda _: adapted()), out, init_from=tmp_path / "adapter", **STILL)
    torch.testing.assert_close(weights(out), dict(given.state_dict()))
    loaded = load_model(tmp_path / "adapter", task_with(build_model=lambda _: adapted()))
    torch.testing.assert_close(loaded.state_dict(), given.state_dict())


def experts(**settings):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    return MixtralForCausalLM(MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes, **settings))


def test_folder_whose_names_differ_on_the_disk_loads_whole_and_other_settings_are_refused(tmp_path, out, other):
    task = task_with(
        build_data=lambda _: Data(torch.randint(32, (16, 4))),
        build_model=lambda _: experts(),
        losses=lambda _, model, batch, progress: {"loss": model(input_ids=batch, labels=batch).loss},
    )
    (given := experts()).save_pretrained(tmp_path / "same")
    torch.testing.assert_close(weights(fit(task, out, init_from=tmp_path / "same", **STILL)), dict(given.state_dict()))
    experts(hidden_act="relu").save_pretrained(tmp_path / "relu")
    with pytest.raises(UserError, match="hidden_act relu -> silu"):
        fit(task, other, init_from=tmp_path / "relu", **STILL)


def test_mlflow_run_continues_after_a_kill(tmp_path, out, monkeypatch):
    environment = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    environment["MLFLOW_DISABLE_TELEMETRY"] = "true"
    flags = "--steps 12 --checkpoint.every 4 --log.every 2 --track.to mlflow --track.project p"
    Job("Regression", out, flags, env=environment | {"FAULT": "step 7 SIGKILL"}).fail()
    assert "failed" not in Job("Regression", out, f"{flags} --workers 1", env=environment).succeed().output
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    import mlflow

    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("p").experiment_id])
    assert run.info.status == "FINISHED"
    assert run.data.params["steps"] == "12"
    history = {point.step: point.value for point in client.get_metric_history(run.info.run_id, "train/loss")}
    assert history == curve(out, "train/loss")


def test_notebook_launcher_trains_on_two_processes(out):
    cell = (
        "import accel_train, tasks; from accelerate import notebook_launcher\n"
        f"def train(): accel_train.fit(tasks.Regression(), out={str(out)!r}, steps=20, batch_size=8)\n"
        f"notebook_launcher(train, num_processes=2, use_port='{free_port()}')"
    )
    subprocess.run([sys.executable, "-c", cell], cwd=ROOT / "tests", check=True, timeout=200)
    assert results(out)["step"] == 20
    assert json.loads((out / "run.json").read_text())["launches"][0]["processes"] == 2
