"""A run deletes and replaces only what it has written, on the disk and on the mirror."""

import ast
import json
import shutil

import pytest
from fsspec import register_implementation
from fsspec.implementations.local import LocalFileSystem
from launching import FIXTURES, ROOT, Job, assert_close, checkpoints, results, steps, train, weights
from tasks import Measured, task_with

import accel_train
from accel_train import UserError
from accel_train.commands.report import report

FLAGS = "--task.width 4 --checkpoint.every 2 --checkpoint.keep 1 --eval.every 2"
DESTROYS = {
    "unlink",
    "rmdir",
    "rmtree",
    "removedirs",
    "rename",
    "renames",
    "truncate",
    "ftruncate",
    "rm",
    "rm_file",
    "mv",
}


def is_destructive(call):
    name, owner = getattr(call.func, "attr", None), ast.unparse(getattr(call.func, "value", call.func))
    if name == "replace":  # of a path, and not of a string or a dataclass
        return owner == "os" or (len(call.args) == 1 and not call.keywords and owner != "dataclasses")
    return name in DESTROYS or (owner, name) in (("os", "remove"), ("shutil", "move"))


def test_one_module_deletes_replaces_and_moves():
    found = set()
    for path in (ROOT / "accel_train").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        if {"os", "shutil"} & imported or any(isinstance(node, ast.Call) and is_destructive(node) for node in nodes):
            found.add(path.name)
    assert found == {"own_files.py"}


def put_everywhere(folder):
    """A file of the user's in every folder, some under names that a run might take for its own."""
    contents = set()
    for inner in [folder, *(path for path in folder.rglob("*") if path.is_dir())]:
        for name in ("notes.txt", "step-99999999.png", "000999.safetensors", ".mine.partial/file"):
            if not (name.startswith("step-") and inner.name == "checkpoints"):
                (inner / name).parent.mkdir(exist_ok=True)
                (inner / name).write_text(text := f"mine: {inner / name}")
                contents.add(text.encode())
    return contents


def contents_of(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("phases", ["", "--phases a steps=1 b steps=1"])
@pytest.mark.parametrize(
    "then",
    [
        "--steps 16",
        "--steps 8 --fresh",
        "--steps 8 --resume {first}",
        "--eval-only",
        "--eval-only --eval.save-outputs --task.val-size 5",
    ],
)
def test_no_command_loses_a_file_of_the_users(tmp_path, out, phases, then):
    flags = f"{FLAGS} {phases} --checkpoint.keep 2 --checkpoint.remote file://{tmp_path}/mirror"
    train("Measured", out, f"{flags} --steps 8")
    train("Measured", out, "--eval-only --eval.save-outputs --eval.save-metrics")
    first = min(out.glob("**/checkpoints/step-*"))
    mine = put_everywhere(out) | put_everywhere(tmp_path / "mirror")
    train("Measured", out, f"{flags} {then.format(first=first)}")
    assert mine <= contents_of(tmp_path)


def test_file_that_has_a_name_of_the_runs_is_set_aside(out):
    train("Measured", out, f"{FLAGS} --steps 4", stop_at=2)
    for name in ("best.safetensors", "results.json", "model.safetensors"):
        (out / name).write_text(f"my {name}")
    train("Measured", out, f"{FLAGS} --steps 4")
    assert {b"my best.safetensors", b"my results.json", b"my model.safetensors"} <= contents_of(out)
    assert results(out)["step"] == 4


def test_older_run_replaces_the_files_of_its_layout_and_no_others(out):
    shutil.copytree(FIXTURES / "run-format-2", out)
    mine = {text for text in put_everywhere(out) if b"step-99999999" not in text}
    train("Scheduled", out, f"--config {out}/config.yaml")
    assert mine <= contents_of(out)
    assert checkpoints(out) == [12]


@pytest.mark.parametrize("phases", ["", "--phases only steps=1"])
def test_longer_run_sets_its_model_results_and_exports_aside(out, phases):
    flags = f"{FLAGS} {phases} --eval.best val/mse"
    train("Measured", out, f"{flags} --steps 4")
    before = {
        name: (out / name).read_bytes()
        for name in ("model.safetensors", "best.safetensors", "results.json", "bias.txt")
    }
    train("Measured", out, f"{flags} --steps 10")
    assert {name: (out / "set-aside" / "finished-at-4" / name).read_bytes() for name in before} == before
    assert results(out)["step"] == 10


def test_adapter_finds_the_base_that_has_trained_on_since(out, other):
    train("Measured", out, f"{FLAGS} --steps 4")
    base = weights(out)["body.0.weight"].clone()
    train("Measured", other, f"{FLAGS} --steps 2 --init-from {out} --freeze body --export-trainable-only")
    train("Measured", out, f"{FLAGS} --steps 10")
    assert accel_train.load_model(other, Measured).body[0].weight.equal(base)


def test_new_export_replaces_its_own_files_and_leaves_the_users_in_place(out):
    def export_files(self, model, folder):
        (folder / "hub").mkdir()
        (folder / "hub" / f"weights-{len(list(out.glob('set-aside/*')))}.bin").write_text("weights")

    accel_train.fit(task_with(export_files=export_files), out=out, steps=2)
    (out / "hub" / "README.md").write_text("mine")
    accel_train.fit(task_with(export_files=export_files), out=out, steps=4)
    assert sorted(path.name for path in (out / "hub").iterdir()) == ["README.md", "weights-1.bin"]


def test_checkpoints_kept_for_good_stay_without_the_flag(tmp_path, out):
    flags = f"{FLAGS} --steps 14 --checkpoint.remote file://{tmp_path}/mirror"
    train("Measured", out, f"{flags} --checkpoint.keep-every 3", stop_at=7)
    train("Measured", out, flags)
    assert checkpoints(out) == checkpoints(tmp_path / "mirror") == [3, 6, 14]


def test_checkpoint_of_another_run_is_neither_thinned_out_nor_resumed_from(out, other):
    train("Measured", other, f"{FLAGS} --steps 9 --checkpoint.keep-every 1")
    train("Measured", out, f"{FLAGS} --steps 8", stop_at=4)
    for name in ("step-00000001", "step-00000009"):
        shutil.copytree(other / "checkpoints" / name, out / "checkpoints" / name)
    with pytest.raises(UserError, match="step-00000009 is of another run"):
        train("Measured", out, f"{FLAGS} --steps 8")
    shutil.rmtree(out / "checkpoints" / "step-00000009")
    assert checkpoints(train("Measured", out, f"{FLAGS} --steps 8")) == [1, 8]


def test_project_with_a_copied_checkpoint_is_still_refused(out, other):
    shutil.copytree(train("Measured", other, f"{FLAGS} --steps 2") / "checkpoints", out / "checkpoints")
    (out / "config.yaml").write_text("mine: 1")
    with pytest.raises(UserError, match=r"would overwrite its config\.yaml"):
        train("Measured", out, f"{FLAGS} --steps 4")


def test_predictions_stay_beside_the_same_scores_and_are_set_aside_for_others(out):
    train("Measured", out, f"{FLAGS} --steps 2")
    train("Measured", out, "--eval-only --eval.save-outputs --eval.save-metrics")
    predictions = contents_of(out / "eval" / "outputs") | contents_of(out / "eval" / "samples")
    train("Measured", out, "--eval-only")
    assert contents_of(out / "eval" / "outputs") | contents_of(out / "eval" / "samples") == predictions
    train("Measured", out, f"{FLAGS} --steps 4")
    train("Measured", out, "--eval-only")
    assert not (out / "eval" / "outputs").exists()
    assert predictions <= contents_of(out / "eval" / "set-aside")


def test_report_replaces_a_report_and_no_other_page(tmp_path, out):
    train("Measured", out, f"{FLAGS} --steps 2")
    for _ in range(2):
        report((out,), tmp_path / "page.html")
    (tmp_path / "page.html").write_text("<h1>Mine</h1>")
    with pytest.raises(UserError, match="is no report"):
        report((out,), tmp_path / "page.html")


@pytest.mark.parametrize("fresh", ["", "--fresh"])
@pytest.mark.parametrize("name", ["model.safetensors", "checkpoints/step-00001000/weights.pt"])
def test_mirror_with_files_of_others_is_refused(tmp_path, out, name, fresh):
    (file := tmp_path / "mirror" / name).parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(UserError, match="is no run's mirror"):
        train("Measured", out, f"{FLAGS} --checkpoint.remote file://{tmp_path}/mirror {fresh}")
    assert contents_of(tmp_path / "mirror") == {b"mine"}


@pytest.mark.parametrize("then", ["--steps 8", "--steps 4 --seed 1 --fresh"])
def test_mirror_keeps_an_earlier_result_whose_disk_is_gone(tmp_path, out, other, then):
    flags = f"{FLAGS} --checkpoint.remote file://{tmp_path}/mirror"
    earlier = (train("Measured", out, f"{flags} --steps 4") / "model.safetensors").read_bytes()
    train("Measured", other, f"{flags} {then}")
    assert earlier in contents_of(tmp_path / "mirror" / "set-aside")
    assert_close(tmp_path / "mirror", other, tolerance=0)


class Unreliable(LocalFileSystem):
    error = None

    def _check(self):
        if Unreliable.error:
            raise Unreliable.error

    def put_file(self, *arguments, **options):
        self._check()
        return super().put_file(*arguments, **options)

    def _open(self, path, mode="rb", **options):
        if "w" in mode:
            self._check()
        return super()._open(path, mode, **options)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unreliable://"))


register_implementation("unreliable", Unreliable, clobber=True)


def test_mirror_that_denies_writing_is_refused_before_the_first_step(tmp_path, out, monkeypatch):
    monkeypatch.setattr(Unreliable, "error", PermissionError("Access Denied"))
    with pytest.raises(UserError, match=r"cannot be written to \(Access Denied"):
        next(steps("Measured", out, f"{FLAGS} --checkpoint.remote unreliable://{tmp_path}/mirror"))


@pytest.mark.parametrize("phases", ["", "--phases a steps=1 b steps=1"])
def test_result_that_never_reached_the_mirror_is_an_error_until_it_has(tmp_path, out, monkeypatch, phases):
    flags = f"{FLAGS} --steps 6 {phases} --checkpoint.remote unreliable://{tmp_path}/mirror"
    with pytest.raises(UserError, match="Run the same command to upload them"):
        for step in steps("Measured", out, flags):
            if step.step == 5:
                monkeypatch.setattr(Unreliable, "error", ConnectionError("the server is away"))
    assert results(out)["step"] == 6
    monkeypatch.undo()
    train("Measured", out, flags)
    assert json.loads(max((tmp_path / "mirror").rglob("results.json")).read_text()) == results(out)


@pytest.mark.parametrize("flags", ["", "--media.val-every 1", "--eval.best val/mse --eval.every 1"])
def test_moved_run_leaves_its_successor_alone_and_saves_elsewhere(tmp_path, out, other, flags):
    flags = f"--task.width 4 --steps 9 --checkpoint.every 6 {flags}"
    with pytest.raises(UserError, match="another run has"):
        for step in steps("Measured", out, flags):
            if step.step == 1:
                out.rename(tmp_path / "moved")
                Job("Measured", out, f"{FLAGS} --steps 2 --seed 5").succeed()
                successors = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == successors
    [saved] = tmp_path.glob("run-stopped/checkpoints/step-*")
    train("Measured", tmp_path / "moved", f"{flags} --resume {saved} --accept-changes")
    assert_close(tmp_path / "moved", train("Measured", other, flags), tolerance=0)
