"""Flags, config files, and what a mistake in them looks like."""

import enum
import importlib.metadata
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest
import torch
from launching import TASKS, Job, assert_same_run, checkpoints, fit, forked_launcher, train
from tasks import Regression

from accel_train import Config, Data, Task, UserError, command, run
from accel_train.commands.flags import parse_command
from accel_train.commands.unknown_flags import OF_OTHER_TRAINERS
from accel_train.config.conversion import flag_types
from accel_train.config.task_lookup import RECIPES, find_task


def parse(flags, task=Regression):
    return parse_command(flags.split(), task)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optim.lrr 1", r"--optim.lrr.*Did you mean --optim.lr\b"),
        ("--lr 1", r"Did you mean --optim.lr\?"),
        ("--width 1", r"Did you mean --task.width\?"),
        ("--compile true", "takes no value"),
        ("--steps 1 2", "--steps got a value too many"),
        ("--learning_rate 1e-3", r"Use --optim.lr\."),
        ("--gradient-accumulation-steps=4", "Use --micro-batch-size"),
        ("--trainer.max_epochs 4 --output_dir a", r"Use --epochs\.\n.*Use --out\."),
        ("--steps 0", "--steps must be above 0"),
        ("--optim.lr -1", "--optim.lr must be 0 or more"),
        ("--optim.lr nan", "--optim.lr must be 0 or more"),
        ("--steps 5 --epochs 2", "only one"),
        ("--ema-decay 1.5", "between 0 and 1"),
        ("--eval.patience 2", "--eval.best"),
        ("--optim.schedule step", "step-size"),
        ("--loss-weights mse much", "--loss-weights mse takes a number"),
        (
            "--batch-size 100 --micro-batch-size 16",
            r"100 = 1 process × \? micro-batches × 16. Use --batch-size 96 or 112",
        ),
        ("--task.train-size 0", "train set is empty"),
        ("--freeze haed", "--freeze 'haed' matches nothing. Did you mean head"),
        ("--freeze *", "nothing to train"),
        ("--optim.groups boddy.* lr_scale=2", "Did you mean body"),
        ("--optim.groups head lr_scal=2", "Did you mean lr_scale"),
        ("--optim.clip-modules haed 1", "Did you mean head"),
        ("--optim.name adamww", "Did you mean adamw"),
        ("--optim.name lbfgs --precision fp16", "closure does not work with --precision fp16"),
        ("--optim.options momentum 0.9", "adamw option 'momentum'"),
        ("--optim.schedules weight_decy cosine", "Did you mean weight_decay"),
        ("--loss-weights mes 2 --checkpoint.every 1", "'mes' matches nothing. Did you mean mse"),
        ("--loss-schedules mes cosine --steps 3", "Did you mean mse"),
        ("--eval.best val/mes", "If it is spelt right"),
        ("--log.gradients-every 1 --log.gradients-at haed", "Did you mean head"),
        ("--data.weights trian 1", "Did you mean train"),
        ("--phases warm steps=1 --last-phase wram", "Did you mean warm"),
        ("--track.to wandbb", "Did you mean wandb"),
        ("--checkpoint.remote s3://key:secret@bucket/run", "must not hold credentials"),
        ("--cuda.allocator backend:cudaMallocAsync", "Set PYTORCH_CUDA_ALLOC_CONF"),
        ("--config absent.yaml", "Cannot read the config file absent.yaml"),
        ("--eval-only", "holds no run"),
    ],
)
def test_mistake_gets_a_clear_message_before_any_work_is_kept(out, flags, message):
    with pytest.raises(UserError, match=message):
        train("Measured", out, flags)
    assert not checkpoints(out)
    train("Measured", out, "--steps 1")  # and the mended command needs no --fresh


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (f"{TASKS}:Regresion", "no task 'Regresion'. Its tasks: Regression, Measured"),
        (str(TASKS), "several tasks"),
        ("absent.py:Task", "does not exist"),
        ("radience", "Did you mean radiance"),
    ],
)
def test_wrong_task_is_named(reference, message):
    with pytest.raises(UserError, match=message):
        parse_command([reference], "radiance")


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"losses": lambda self, model, batch, progress: {"mse": model(batch["x"])}}, r"'mse' has the shape \(32, 3\)"),
        ({"losses": lambda self, model, batch, progress: model(batch["x"]).mean()}, "must return a dict"),
        ({"losses": Task.losses}, "has no method losses"),
        ({"counts": lambda self, batch: {"mse": batch["mask"]}}, "Give one number"),
        ({"build_data": lambda self: [1, 2]}, "must return accel_train.Data"),
        ({"build_data": lambda self: Data(torch.utils.data.DataLoader([1]))}, "is a DataLoader"),
        ({"build_data": lambda self: Data(n for n in range(3))}, "again and again"),
        ({"build_model": lambda self: None}, "must return a torch.nn.Module"),
        ({"visualize": lambda self, model, batch: {"x": batch["x"]}}, "Mark it as what it is"),
        ({"__annotations__": {"depth": int}, "depth": 3}, "Put @dataclass above it"),
    ],
)
def test_mistake_in_a_task_gets_a_clear_message(out, methods, message):
    with pytest.raises(UserError, match=message):
        fit(type("Mistaken", (Regression,), methods)(), out, steps=1)


@pytest.mark.parametrize(
    ("flags", "named"), [("--batch-size 33", "cannot be split"), ("--stepz 3", "--stepz"), ("--steps few", "few")]
)
def test_mistake_is_one_message_from_one_process(out, flags, named):
    output = Job("Regression", out, flags, processes=2, via=forked_launcher("cpu_ddp", "--quiet")).fail().output
    assert len([line for line in output.splitlines() if named in line]) == 1
    assert "Traceback" not in output
    assert not out.exists()


class Color(enum.Enum):
    red = 1
    blue = 2


@dataclass(frozen=True)
class Inner:
    depth: int = 1
    rate: float = 0.5


@dataclass
class Typed(Regression):
    data: Path = field(kw_only=True)
    """Where the data is."""
    sizes: tuple[int, ...] = (1, 2)
    mode: Literal["a", "b"] = "a"
    color: Color = Color.red
    limit: float | None = None
    inner: Inner = Inner()
    table: dict[str, int] = field(default_factory=lambda: {"a": 1})

    def default_settings(self):
        return {"minutes": 3, "optim": {"lr": self.width / 100, "clip": 2}, "loss_weights": {"mse": 2, "psnr": 0}}


def test_flags_win_over_the_file_and_the_file_over_the_task(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "batch-size: 8\nseed: 1\nprecision: no\noptim: {weight_decay: 1e-2}\ntask: {width: 5, data: d}"
    )
    task, config = parse(
        f"--config {tmp_path}/c.yaml --seed=2 --steps 7 --loss-weights a 1 --loss_weights mse 3 --task.inner.depth 4",
        Typed,
    )
    assert (task.width, task.data, task.inner) == (5, Path("d"), Inner(4))
    assert (config.batch_size, config.seed, config.precision, config.steps, config.minutes) == (8, 2, "no", 7, None)
    assert (config.optim.lr, config.optim.clip, config.optim.weight_decay) == (0.05, 2, 0.01)
    assert config.loss_weights == {"mse": 3, "psnr": 0, "a": 1}
    assert parse("--task.data d --optim.clip None", Typed)[1].optim.clip is None


def test_every_kind_of_field_survives_the_config_file(out):
    flags = "--task.data d --task.sizes 3 --task.mode b --task.color blue --task.limit 1e-3"
    flags += " --task.table b 2 --task.inner.rate 2"
    task, config = parse(
        f"{flags} --steps 1 --out {out} --loss-schedules mse cosine,warmup=2 --freeze head --precision no", Typed
    )
    assert task.table == {"b": 2}
    list(run(task, config))
    assert parse(f"{Path(__file__)}:Typed --config {out}/config.yaml") == (task, config)


def test_config_of_a_run_repeats_it(out, other):
    train("Growing", out, "--steps 6 --task.dropout 0.1 --seed 3 --fresh")
    list(run(*parse_command(["--config", f"{out}/config.yaml", "--out", str(other)], "radiance")))
    assert_same_run(out, other)
    assert "fresh: false" in (out / "config.yaml").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("# größe\r\nsteps: 1e3 \r\noptim:\r\n  lr: '3e-4'\r\neval:\r\n".encode(encoding))
    config = parse(f"--config {tmp_path}/c.yaml")[1]
    assert (config.steps, config.optim.lr) == (1000, 3e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim: {lrr: 1}", "optim.lrr.*Did you mean optim.lr"),
        ("steps: 1.5", "--steps takes a whole number"),
        ("task: {width: wide}", "--task.width takes a whole number"),
        ("steps: 1\nsteps: 2", "given twice.*line 2"),
        ("optim:\n\tlr: 1", "indented with spaces"),
        ("steps: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("- steps", "keys with values"),
        pytest.param("steps: " + "[" * 100_000, "over 32 levels", id="deep"),
        ("format_version: 2", "Upgrade"),
    ],
)
def test_mistake_in_a_config_file_names_the_file(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=f"c.yaml.*{message}"):
        parse(f"--config {tmp_path}/c.yaml")


def printed(capsys, arguments, task="radiance"):
    with pytest.raises(SystemExit) as leaving, command(task, arguments.split()):
        pass
    assert leaving.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("recipe", RECIPES)
def test_help_fits_eighty_lines_and_has_the_tasks_flags_and_twenty_more(capsys, monkeypatch, recipe):
    monkeypatch.setenv("COLUMNS", "120")
    text = printed(capsys, f"{recipe} --help")
    flags = re.findall(r"^  (--[\w.-]+)", text, re.M)
    assert len(text.splitlines()) <= 80
    assert "None}" not in text
    assert "[]" not in text
    assert len(flags) == 20 + len(flag_types(find_task(recipe)))


def test_help_gives_meanings_and_the_tasks_defaults_and_the_other_flags_by_group(capsys):
    text = " ".join(printed(capsys, "--help").split())
    assert "--batch-size N Samples per optimizer step, over all processes. [2048]" in text
    assert "--task.data PATH Where the data is. [required]" in " ".join(printed(capsys, "--help", Typed).split())
    assert "--cuda.tf32" in (text := printed(capsys, "--help cuda"))
    assert "--steps" not in text
    listed = re.findall(r"^  (--[\w.-]+)", printed(capsys, "--help all"), re.M)
    assert {flag.replace("no-", "") for flag in listed} >= flag_types(Config).keys()


def test_version_is_the_installed_one(capsys):
    assert printed(capsys, "--version").startswith(f"accel-train {importlib.metadata.version('accel-train')}, ")


def test_whole_numbers_may_have_an_exponent():
    task, config = parse("--steps 1e3 --task.width 1.6e1 --optim.warmup 2.5e-2 --micro-batch-size auto")
    assert repr((config.steps, task.width, config.optim.warmup, config.micro_batch_size)) == "(1000, 16, 0.025, 'auto')"


@pytest.mark.parametrize("value", ["1.5", "1e-1", "few", "1e999"])
def test_value_that_is_no_whole_number_is_named(capsys, value):
    with pytest.raises(SystemExit):
        parse(f"--steps {value}")
    assert f"--steps: it takes a whole number or None, not '{value}'" in capsys.readouterr().err


def test_answers_to_other_trainers_name_flags_that_exist():
    named = {flag for answer in OF_OTHER_TRAINERS.values() for flag in re.findall(r"--[\w.-]*\w", answer)}
    assert named - flag_types(Config).keys() == {"--num_processes"}
    assert not OF_OTHER_TRAINERS.keys() & flag_types(Config).keys()
