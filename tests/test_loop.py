"""The loop reads as it runs, and edits to a copy behave as they read."""

import inspect
import json
import re
from pathlib import Path

import pytest
import torch
from launching import (
    ROOT,
    Job,
    assert_close,
    assert_same_run,
    board_events,
    curve,
    results,
    steps,
    train,
    weights,
)
from loop_edits import EDITS, SOURCE, edited, patched
from tasks import Net, Regression, make_points

import accel_train
from accel_train import UserError, parts
from accel_train.commands.new import new

FULL = "--steps 8 --batch-size 100 --log.every 1"
X, Y, _ = make_points(100, 0)
RESTORE = "checkpoints.restore()"


def test_loop_is_short_and_names_what_it_does():
    assert len(SOURCE.splitlines()) <= 170
    for call in ("evaluator.validate()", "evaluator.test()", "checkpoints.save()", "export_model("):
        assert call in SOURCE


def test_every_public_name_says_what_it_is():
    things = [getattr(module, name) for module in (accel_train, parts) for name in module.__all__ if name != "Media"]
    for cls in filter(inspect.isclass, list(things)):
        things += [
            m for name, m in vars(cls).items() if name[0] != "_" and (inspect.isfunction(m) or isinstance(m, property))
        ]
    silent = [
        thing for thing in things if not (thing.__doc__ or "").strip() or re.match(r"\w+\(|Collective", thing.__doc__)
    ]
    assert not silent


def test_few_modules_lie_loose():
    assert len(list((ROOT / "accel_train").glob("*.py"))) <= 10


def test_each_field_of_the_runs_state_has_one_owner():
    from accel_train.context import RunState

    sources = {path: path.read_text() for path in (ROOT / "accel_train").rglob("*.py") if "recipes" not in path.parts}
    for name in set(RunState.__dataclass_fields__) - {"first_step"}:
        writes = re.compile(rf"^ *(\S+, )*[\w.]*state\.{name}(, \S+)* [+|]?= ", re.M)
        assert len([path for path, source in sources.items() if writes.search(source)]) == 1, name


def last_checkpoint(out, name):
    return weights(sorted(out.glob("checkpoints/step-*"))[-1], name)


@pytest.mark.parametrize("title", EDITS)
def test_edit_from_the_docs_takes_effect_and_survives_a_kill_and_a_split(tmp_path, title):
    new(project := tmp_path / "project")
    task, script = f"{project}/task.py", ROOT / "tests" / "train_until_step.py"
    flags = "--steps 12 --micro-batch-size 16 --checkpoint.every 3 --eval.every 4 --log.every 1 --optim.lr 0.05"
    plain = train(task, tmp_path / "plain", flags)
    (project / "loop.py").write_text(patched(SOURCE, EDITS[title]))
    flags += " --gradient-noise 0.1" if "flags" in title else ""
    whole, killed, moved = (tmp_path / name for name in ("whole", "killed", "moved"))
    Job(task, whole, flags, script=project / "train.py").succeed()
    assert Job(task, killed, flags, script=script, env={"KILL_AFTER": 8}).wait().status == -9
    assert "Resuming" in Job(task, killed, flags, script=project / "train.py").succeed().output
    assert_same_run(killed, whole)
    Job(task, moved, f"{flags} --resume {whole}/checkpoints/step-00000006", 2, script=project / "train.py").succeed()
    assert_close(moved, whole, tolerance=1e-4)

    if "second model" in title:
        assert_close(*(last_checkpoint(out, "model_1.safetensors") for out in (killed, whole)), tolerance=0)
        assert_close(*(last_checkpoint(out, "model_1.safetensors") for out in (moved, whole)), tolerance=1e-4)
        assert torch.load(moved / "checkpoints" / "step-00000012" / "scheduler.bin")["last_epoch"] == 12
    elif "validation" in title:
        assert results(whole)["val/rmse"] == results(whole)["val/mse"] ** 0.5
    else:
        assert (weights(whole)["2.weight"] - weights(plain)["2.weight"]).abs().max() > 1e-3


def test_docs_have_their_edits():
    assert len(EDITS) == (ROOT / "docs" / "loop.md").read_text().count("```diff") >= 7


def test_flag_of_a_copied_loop_is_stored_compared_and_shown(tmp_path, out, capsys):
    (tmp_path / "loop.py").write_text(patched(SOURCE, EDITS["Add flags of your own"]))
    from accel_train.config.task_lookup import _import_file

    loop = _import_file(tmp_path / "loop.py").train
    accel_train.fit(Regression(), loop, out=out, steps=2, gradient_noise=0.1)
    assert "gradient_noise: 0.1" in (out / "config.yaml").read_text()
    with pytest.raises(UserError, match=r"--gradient-noise: 0.1 -> 0.0"):
        list(accel_train.run(Regression(), accel_train.configure(Regression(), out=out, steps=4), loop))
    train("Regression", out, "--eval-only")  # which needs no loop, and so none of its flags
    with pytest.raises(SystemExit), accel_train.command(Regression, ["--help"], loop):
        pass
    assert "--gradient-noise" in capsys.readouterr().out


def test_constructors_change_nothing_on_disk(tmp_path, out):
    flags = "--steps 9 --eval.every 2 --eval.best mse --log.every 1"
    train("Measured", out, flags, stop_at=4)
    (out / "metrics.jsonl").write_text((out / "metrics.jsonl").read_text() + '{"step": 5}\n')  # as after a kill
    (out / "best.safetensors").unlink()
    seen = []

    def look():
        seen.append({path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.suffix != ".log"})

    train(
        "Measured",
        out,
        flags,
        loop=edited(tmp_path, ("model = ", "look()\n..."), (RESTORE, "look()\n...\nlook()"), look=look),
    )
    assert seen[0] == seen[1] != seen[2]


@pytest.mark.parametrize("schedule", ["constant", "linear"])
def test_rate_that_the_loop_changes_is_used_logged_and_not_compounded(tmp_path, out, other, schedule):
    scaling = edited(
        tmp_path, ("schedules.apply", "...\nfor group in optimizer.param_groups:\n    group['lr'] *= 0.25")
    )
    flags = f"{FULL} --optim.name sgd --optim.schedule {schedule}"
    train("Regression", out, f"{flags} --optim.lr 0.5", stop_at=3, loop=scaling)
    assert_same_run(
        train("Regression", out, f"{flags} --optim.lr 0.5", loop=scaling),
        train("Regression", other, f"{flags} --optim.lr 0.125"),
    )


def test_option_that_the_loop_changes_between_steps_stays_also_across_a_stop(tmp_path, out):
    change = "...\nif run.state.step == 2:\n    optimizer.param_groups[0].update(lr=0.01, momentum=0.5)"
    loop, flags = (
        edited(tmp_path, ("run.state.step += 1", change)),
        f"{FULL} --optim.name sgd --optim.lr 0.1 --optim.options momentum 0.9",
    )
    for stop_at in (2, 5, None):
        train("Regression", out, flags, stop_at=stop_at, loop=loop)
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for step in range(8):
        optimizer.param_groups[0].update({"lr": 0.01, "momentum": 0.5} if step == 2 else {})
        optimizer.zero_grad()
        (model(X) - Y).square().mean().backward()
        optimizer.step()
    assert_close(out, model.state_dict())
    assert list(curve(out, "train/lr").values()) == [0.1] * 2 + [0.01] * 6


@pytest.mark.parametrize(
    "statement",
    [
        "optimizer.state[p]['exp_avg'] = torch.zeros_like(p)",
        "optimizer.state[p] = {key: value * 0 for key, value in optimizer.state[p].items()}",
        "del optimizer.state[p]",
        "optimizer.state.clear()",
        "optimizer.state = __import__('collections').defaultdict(dict)",
    ],
)
def test_replaced_optimizer_state_is_the_one_used(tmp_path, out, statement):
    code = f"if progress.step == 3:\n    for p in model.parameters():\n        {statement}"
    loop = edited(tmp_path, ("guard.begin()", f"...\n{code}"))
    train("Regression", out, f"{FULL} --optim.lr 0.01 --optim.groups head weight_decay=0", loop=loop)
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(8):
        exec(code, {"torch": torch, "model": model, "optimizer": optimizer, "progress": accel_train.Progress(step, 0)})
        optimizer.zero_grad()
        (model(X) - Y).square().mean().backward()
        optimizer.step()
    assert_close(out, model.state_dict())


def test_parameter_that_the_loop_replaces_is_trained(tmp_path, out):
    replace = "...\nif run.state.step == 2:\n    model.head.bias = torch.nn.Parameter(torch.ones(3))"
    train("Regression", out, f"{FULL} --optim.lr 0.05", loop=edited(tmp_path, ("run.state.step += 1", replace)))
    assert (weights(out)["head.bias"] - 1).abs().min() > 0.1


def test_closure_of_the_loops_own_reaches_any_optimizer(tmp_path, out):
    calls = []
    train(
        "Regression",
        out,
        FULL,
        loop=edited(tmp_path, ("optimizer.step(closure)", "optimizer.step(lambda: calls.append(1))"), calls=calls),
    )
    assert len(calls) == 8


SECOND = "accelerator.prepare(torch.optim.SGD([model.head.bias], 0.1, 0.9))"


@pytest.mark.parametrize(
    ("edits", "flags", "message"),
    [
        (
            [("progress = run.progress", "...\nif progress.step == 2:\n    continue")],
            "",
            "from step 2 to step 2.*`continue`",
        ),
        ([("run.state.step += 1", "run.state.step += 2")], "", "from step 0 to step 2"),
        ([(RESTORE, "pass")], "", r"before checkpoints.restore\(\)"),
        ([(RESTORE, "...\n...")], "", "twice"),
        ([("optimizer = ", "optimizer = build_optimizer(run, model)")], "", "before accelerator.prepare"),
        ([(RESTORE, f"...\n{SECOND}")], "", "SGD to the Accelerator after checkpoints.restore"),
        ([(RESTORE, "...\naccelerator.prepare(torch.nn.Linear(1, 1))")], "", "Linear to the Accelerator after"),
        (
            [(RESTORE, "...\naccelerator.register_for_checkpointing(torch.nn.ReLU())")],
            "",
            "ReLU to the Accelerator after",
        ),
        ([(RESTORE, f"{SECOND}\n...")], "--precision fp16", "unscale its gradients twice"),
        ([(RESTORE, "optimizer.add_param_group({'params': []})")], "", "A new parameter group"),
        ([("ema.update()", "...\ncheckpoints.save()")], "", "within a step"),
        ([("ema.update()", "...\noptimizer.param_groups[0]['lr'] /= 2")], "--optim.schedule cosine", "would overwrite"),
        ([("optimizer.step(closure)", "optimizer.step()")], "--optim.name lbfgs", "LBFGS needs a closure"),
        ([("ema.update()", "accelerator.log({'weights': model.head.weight})")], "", "Cannot log 'weights'"),
    ],
)
def test_edit_that_would_break_a_promise_raises_with_the_reason(tmp_path, out, edits, flags, message):
    with pytest.raises(UserError, match=message):
        train("Regression", out, f"{FULL} {flags}", loop=edited(tmp_path, *edits))


class Kept:
    def __init__(self, value=0):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def counting(folder, kept):
    register, count = "accelerator.register_for_checkpointing(kept)\n...", "...\nkept.value += 1"
    return edited(folder, (RESTORE, register), ("ema.update()", count), kept=kept)


def test_registered_state_that_needs_pickling_is_refused_before_the_first_step(tmp_path, out):
    with pytest.raises(UserError, match=r"of the Kept holds a pathlib.*PosixPath"):
        next(steps("Regression", out, FULL, counting(tmp_path, Kept(Path("a")))))


def test_registered_state_never_runs_code_from_a_checkpoint(tmp_path, out):
    from test_checkpointing import Payload, reseal

    path = train("Regression", out, FULL, 3, counting(tmp_path, Kept())) / "checkpoints" / "step-00000003"
    torch.save(Payload(tmp_path / "ran"), path / "custom_checkpoint_0.pkl")
    reseal(path)
    with pytest.raises(UserError, match="could run code"):
        train("Regression", out, FULL, loop=counting(tmp_path, Kept()))
    assert not (tmp_path / "ran").exists()


def test_loop_that_gives_the_accelerator_other_things_resumes_only_when_that_is_accepted(tmp_path, out):
    train("Regression", out, FULL, stop_at=2)
    with pytest.raises(UserError, match=r"state of nothing else, and this loop gives the Accelerator Kept"):
        train("Regression", out, FULL, loop=counting(tmp_path, Kept()))
    train("Regression", out, f"{FULL} --accept-changes", 4, counting(tmp_path, Kept()))
    train("Regression", out, FULL, 5, counting(tmp_path, kept := Kept()))
    assert kept.value == 3
    assert results(train("Regression", out, f"{FULL} --accept-changes"))["step"] == 8


def test_hooks_of_save_state_may_write_folders_which_the_mirror_carries(tmp_path, out, other):
    loaded = []

    def save(models, weights, folder):
        Path(folder, "extra").mkdir()
        Path(folder, "extra", "note.txt").write_text("kept")

    def load(models, folder):
        loaded.append(Path(folder, "extra", "note.txt").read_text())

    hooks = "accelerator.register_save_state_pre_hook(save)\naccelerator.register_load_state_pre_hook(load)\n..."
    loop, flags = (
        edited(tmp_path, (RESTORE, hooks), save=save, load=load),
        f"{FULL} --checkpoint.remote file://{tmp_path}/mirror",
    )
    train("Regression", out, flags, 3, loop)
    assert "extra/note.txt" in (out / "checkpoints" / "step-00000003" / "checksums.sha256").read_text()
    train("Regression", other, flags, loop=loop)
    assert loaded == ["kept"]


def test_second_optimizer_beside_a_sharded_model_survives_a_kill(tmp_path, out, other):
    new(project := tmp_path / "project")
    second = "extra = torch.nn.Linear(1, 1)\n"
    second += "extra, second = accelerator.prepare(extra, torch.optim.Adam(extra.parameters()))\n..."
    use = "...\naccelerator.backward(extra(torch.ones(1)).square().sum())\nsecond.step()\nsecond.zero_grad()"
    edited(tmp_path, (RESTORE, second), ("ema.update()", use))
    (tmp_path / "loop_0.py").replace(project / "loop.py")
    flags, script = "--steps 8 --distributed.shard --checkpoint.every 2", project / "train.py"
    Job("Regression", out, flags, 2, env={"FAULT": "step 5 SIGTERM"}, script=script).fail()
    for folder in (out, other):
        Job("Regression", folder, flags, 2, script=script).succeed()
    assert_same_run(out, other)
    assert_close(*(last_checkpoint(folder, "model_1.safetensors") for folder in (out, other)), tolerance=0)


def test_accelerator_log_reaches_every_output_once_across_a_kill(tmp_path, out):
    values = "{'sparsity': torch.tensor(progress.step / 8), 'sizes': {'head': 3}, 'step': 1, 'word': 'hello'}"
    loop = edited(
        tmp_path,
        ("reporter.add(outcome)", f"...\naccelerator.log({values})"),
        (RESTORE, "accelerator.log({'early': 1})\n..."),
    )
    train("Regression", out, FULL, 3, loop)
    train("Regression", out, f"{FULL} --checkpoint.never", 6, loop)  # as if killed after step 6
    train("Regression", out, FULL, loop=loop)
    assert curve(out, "sparsity") == {step + 1: step / 8 for step in range(8)}
    assert curve(out, "early") == {0: 1}
    assert [step for tag, step in board_events(out) if tag == "sizes/head"] == list(range(1, 9))
    assert results(out)["sparsity"] == 7 / 8
    assert "early" not in results(out)
    assert "sparsity" in (out / "report.html").read_text()
    assert (out / "media" / "word" / "step-00000008.txt").read_text() == "hello"


def test_run_records_its_loop_and_says_when_that_changes(tmp_path, out):
    def notices_after(loop, stop_at):
        train("Regression", out, FULL, stop_at, loop)
        return [notice["text"] for notice in json.loads((out / "run.json").read_text()).get("notices", [])]

    halving = ("accelerator.backward(loss)", "accelerator.backward(loss / 2)")
    assert notices_after(edited(tmp_path, halving), 1) == []
    assert notices_after(edited(tmp_path, halving, ("guard.begin()", "...\n# only a comment")), 2) == []
    [notice] = notices_after(None, 3)
    assert "loop_1.py:train" in notice
    assert "accel_train.loop.train" in notice
    assert json.loads((out / "run.json").read_text())["launches"][-1]["loop"]["name"] == "accel_train.loop.train"


def test_each_step_keeps_its_own_metrics(out):
    kept = [step.metrics for step in steps("Regression", out, FULL)]
    assert [metrics["train/loss"] for metrics in kept[1:]] == list(curve(out, "train/loss").values())[:-1]


BREAKS = """
import resource, sys, accel_train
with accel_train.command() as (task, config):
    for step in accel_train.run(task, config):
        if step.step == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[-1]),) * 2)
            break
"""


@pytest.mark.parametrize(("file_limit", "status"), [(10**9, 3), (200_000, 1)])
def test_break_ends_the_command_with_the_status_of_its_save(tmp_path, out, file_limit, status):
    (tmp_path / "breaks.py").write_text(BREAKS)
    job = Job("Regression", out, f"--task.width 512 --note {file_limit}", script=tmp_path / "breaks.py").wait()
    assert job.status == status
    assert ("Error: The checkpoint" in job.output) == (status == 1)
