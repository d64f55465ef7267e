"""No file of a run holds a credential, and those that are shared hold no private path and no data."""

import json
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from launching import Job, results, train
from tasks import Net, Regression

import accel_train
from accel_train import UserError
from accel_train.config.privacy import for_sharing, hide, without_credentials

HERE = Path(__file__)
SECRETS = {
    "wandb_key": "made_up",
    "gitlab_token": "MADEUP02",
    "labKey": "MadeUp03x9",
    "db_passwd": "madeup",
    "credentials": {"hub": "MADEUP05"},
    "signed": "https://store.invalid/train.tar?X-Amz-Expires=60&X-Amz-Signature=MADEUP06",
    "repository": "git+https://MADEUP07@git.invalid/lab/data.git",
    "urls": ["postgres://lab:MADE@UP08@db.invalid/x"],
    "database": "host=db.invalid user=lab password=MADEUP09",
    "headers": {"X-Lab": "MADEUP10"},
    "header_pairs": [["Authorization", "Basic MADEUP11"]],
    "arguments": "curl -H 'Authorization: Bearer MADEUP12'",
    "command": "prepare.py --fast --password MADEUP15 --size 3",
    "words": ["prepare.py", "--api-key", "MADEUP16"],
    "slashed": "postgresql://lab:x@y/MADEUP17@db.invalid/x",
    "function": "https://x.invalid/data?code=MADEUP18",
    "anything": "hf_MADEUP13MADEUP13MADEUP13MADEUP13",
    "stores": [{"name": "lab", "secret": "MADEUP19"}],
    "connection": "AccountName=lab;AccountKey=MADEUP14==;Suffix=x",
}
HARMLESS = {
    "eos_token": "</s>",
    "pad_token": "[PAD]",
    "label_key": "fine_label",
    "image_key": "observation.images.top",
    "target_key": "SalePrice",
    "obs_key": "robot0_eef_pos",
    "tokenizer": "bert-base-uncased",
    "max_tokens": 512,
    "secret_bits": 100,
    "api_key": "",
    "key": "C",
    "pretrained": "distilbert/distilgpt2",
    "url": "https://example.org/data.zip?version=2",
    "remote": "ssh://git@example.org/lab/data.git",
    "prompt": "Answer: yes/no. Ratio: 1/2",
    "data": "data/lego",
}


@pytest.mark.parametrize("name", SECRETS)
def test_credential_is_hidden(name):
    hidden = {}
    stored = json.dumps(hide({"task": {name: SECRETS[name]}}, "", hidden)).lower()
    assert "made" not in stored
    assert "up0" not in stored
    assert hidden


def test_password_of_digits_is_hidden():
    assert hide({"task": {"db_password": 1234}}, "", {}) == {"task": {"db_password": "<hidden>"}}


def test_ordinary_settings_stay_as_they_are():
    assert for_sharing(hide({"task": HARMLESS}, "", {})) == {"task": HARMLESS}


@pytest.mark.parametrize("text", ["one steps=2,task.api_key=MADEUP", "{'password': 'MADEUP'}", "a=b=api_key=MADEUP"])
def test_credential_is_found_within_text(text):
    assert "MADEUP" not in without_credentials(text)


@pytest.mark.parametrize(
    "text",
    [
        "/home/someone/scans",
        "~/someone/scans",
        "../someone/scans",
        "from /mnt/someone/scans on",
        "train:/home/someone/scans",
        "file:///a/someone/scans",
    ],
)
def test_private_path_keeps_its_last_part_only(text):
    assert "someone" not in for_sharing(text)
    assert "scans" in for_sharing(text)


@dataclass
class Private(Regression):
    api_key: str = ""
    token: str = "word"
    folder: Path | None = None

    def build_data(self):
        data = super().build_data()
        return accel_train.Data(data.train, data.val, info={"folder": self.folder, "source": f"x {self.api_key}"})

    def losses(self, model, batch, progress):
        if progress.step == 5:
            raise ConnectionError(f"the server refused {self.api_key}")
        return {"mse": (model(batch["x"]) - batch["y"] * len(self.token)).square().mean()}


def files_with(folder, text):
    return {path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()}


def test_no_file_holds_a_credential_and_no_shared_one_a_path(tmp_path):
    (data := tmp_path / "someone" / "scans").mkdir(parents=True)
    out = tmp_path / "someone" / "run"
    flags = f"--task.folder {data} --task.api-key MADEUP01 --note https://MADEUP02@x.invalid --eval.best val/mse"
    phases = "--phases one steps=2,task.token=MADEUP03 two steps="
    wandb = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    wandb |= {f"WANDB_{kind}_DIR": tmp_path / kind for kind in ("DATA", "CACHE", "CONFIG")}
    Job(f"{HERE}:Private", out, f"{flags} {phases}2 --track.to wandb", env=wandb).succeed()
    shared = {name for name in files_with(out, "someone") if name.endswith((".safetensors", ".html", ".accel-train"))}
    assert not shared
    assert "config.yaml" in files_with(out, str(data))
    assert not files_with(out, "someone/scans") & {path.name for path in out.rglob("*.wandb")}
    assert not [path for path in (tmp_path / "DATA").rglob("*") if path.is_file()]  # no weights wait for an upload
    assert "the server refused" in Job(f"{HERE}:Private", out, f"{flags} {phases}9").fail().output
    assert not files_with(out, "MADEUP")
    hashes = json.loads((out / "phases" / "two" / ".hidden-fields.json").read_text())["hashes"]
    assert files_with(out, hashes["task.api_key"]) == {".hidden-fields.json", "state.json"}


def test_hidden_field_never_falls_back_to_its_default(out, other):
    task = f"{HERE}:Private"
    train(task, out, "--steps 2 --task.token letter")
    for flags in ("--eval-only", f"--config {out}/config.yaml --steps 4"):
        with pytest.raises(UserError, match=r"Give --task\.token again"):
            train(task, out, flags)
    assert results(train(task, out, "--eval-only --task.token letter") / "eval")["val/mse"] == results(out)["val/mse"]
    with pytest.raises(UserError, match=r"--task\.token, which is hidden, has another value"):
        train(task, out, "--steps 4")
    train(task, other, "--steps 2")  # with the default, which its hash proves
    assert results(train(task, other, "--eval-only") / "eval")["val/mse"] == results(other)["val/mse"]


@dataclass
class WithRecords(Regression):
    records: list[tuple[str, float]] = field(default_factory=list)
    table: object = None
    is_needed: bool = False
    base: Path | None = None

    def build_model(self):
        if self.base:
            self.base.read_text()
        return Net(len(self.records) if self.is_needed else 4)


def test_data_in_a_field_is_not_shared_and_a_model_loads_without_it(out, other, tmp_path):
    records = [(f"patient {number}", number / 7) for number in range(40)]
    for folder, is_needed in ((out, False), (other, True)):
        task = WithRecords(records=records, table=np.arange(5000.0) + 0.125, is_needed=is_needed)
        accel_train.fit(task, out=folder, steps=1)
        (tmp_path / f"{folder.name}.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    assert files_with(out, "patient 7") == {"config.yaml", "run.json", "state.json"}
    assert not files_with(out, "4321.125")
    assert accel_train.load_model(tmp_path / "run.safetensors", WithRecords).head.in_features == 4
    assert accel_train.load_model(other, WithRecords).head.in_features == 40
    with pytest.raises(UserError, match=r"WithRecords\.records is needed"):
        accel_train.load_model(tmp_path / "other.safetensors", WithRecords)


def test_weights_in_their_run_get_its_full_paths(out, tmp_path):
    (base := tmp_path / "base.txt").touch()
    accel_train.fit(WithRecords(base=base), out=out, steps=1, phases={"only": {}})
    for source in (out, out / "model.safetensors", *out.glob("phases/only/checkpoints/step-*")):
        assert isinstance(accel_train.load_model(source, WithRecords), torch.nn.Module)


@pytest.mark.parametrize("is_added", [False, True])
def test_task_that_is_in_no_commit_is_recorded_as_a_change(tmp_path, out, is_added):
    (project := tmp_path / "project").mkdir()
    (project / "in_git.py").write_text((HERE.parents[1] / "tasks.py").read_text())
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    for words in (
        ["init"],
        ["add", "in_git.py"] if is_added else ["status"],
        ["commit", "--allow-empty", "-m", "Start"],
    ):
        subprocess.run([*git, *words], cwd=project, capture_output=True, check=True)
    train(f"{project}/in_git.py:Regression", out, "--steps 1")
    assert json.loads((out / "run.json").read_text())["launches"][0]["git"]["has_changes"] is not is_added
