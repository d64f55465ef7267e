"""What every drawn run is held to. As a script, it runs the laws that need a launch, in the launched processes."""

import dataclasses
import io
import json
import os
import random
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from launching import ROOT, Job, assert_close, on_gpu, records, results, weights, words

import accel_train
from accel_train.base.refused_pairs import RefusedPair
from accel_train.commands.flags import parse_command
from accel_train.commands.replay import replay
from accel_train.config.feedback import Feedback
from accel_train.config.schema import called
from generated.drawing import Draw
from generated.habits import SEEN
from generated.parts import Points
from generated.plain_loop import train_plainly

FOREIGN = ("notes.txt", "checkpoints/notes.txt", "checkpoints/note-00000001.json", "media/a.png", "logs/job.log")
ROUNDING, ROUNDING_IN_16_BITS = 3e-4, 5e-2


class Trial:
    """The runs of one draw, in one folder."""

    def __init__(self, drawn, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.drawn, self.folder, self.task = drawn, folder, drawn.write_task(folder)
        self.chance, self.parsed = random.Random(str(drawn)), {}
        self.tolerance = ROUNDING_IN_16_BITS if "16-bits" in drawn or "chaotic" in drawn else ROUNDING
        # torch compiles a launch's first step for its own shapes and floats: a limit of docs/promises.md.
        self.tolerance_of_resume = self.tolerance if "compile" in drawn and "recompiles" in drawn else 0

    def parse(self, name, drawn=None, **settings):
        """A new task, and the config. Parsing takes longer than a launch, so it is done once."""
        drawn = drawn or self.drawn
        if drawn not in self.parsed:
            every = "" if "by-epochs" in drawn else f"--checkpoint.every {self.chance.randint(2, 5)}"
            flags = f"{drawn.flags(self.folder / 'start')} {every} --checkpoint.keep 6 --log.level warning"
            self.parsed[drawn] = parse_command(words(self.task, self.folder, flags), "radiance")
        task, config = self.parsed[drawn]
        return type(task)(), dataclasses.replace(config, out=self.folder / name, **settings)

    def train(self, name, drawn=None, stop_at=None, **settings):
        """One launch. Returns its last step."""
        task, config = self.parse(name, drawn, **settings)
        self.feedback, last = Feedback(), None
        if config.compile:
            torch.compiler.reset()
        loop = (drawn or self.drawn).loop(self.folder)
        for step in accel_train.run(task, called(config, feedback=self.feedback), loop):
            last = step.step
            if last == stop_at:
                step.request_stop()
        return last

    def train_start(self):
        """The weights of --init-from."""
        if "init-from" in self.drawn:
            bare = Draw(tuple(choice for choice in self.drawn.choices if choice.slot == "optimizer"))
            self.train("start", bare.plus("best"), seed=9, steps=2)

    def assert_close(self, first, second, tolerance):
        first, second = (side if isinstance(side, dict) else weights(self.folder / side) for side in (first, second))
        assert_close({name: first[name] for name in second}, second, tolerance)

    def assert_same_run(self, first, second):
        self.assert_close(first, second, self.tolerance_of_resume)
        if self.tolerance_of_resume:
            return
        assert records(self.folder / first) == records(self.folder / second)
        assert results(self.folder / first) == results(self.folder / second)


def resumes_from_every_step(trial, straight, steps):
    """And touches no file of the user's. Compiling takes so long that such a run stops only twice."""
    name, is_main = f"{straight}-in-pieces", os.environ.get("RANK", "0") == "0"
    stops = sorted(trial.chance.sample(range(1, steps), 2)) if "compile" in trial.drawn else range(1, steps + 1)
    for stop in stops:
        assert trial.train(name, stop_at=stop) == stop
        for path in (trial.folder / name / foreign for foreign in FOREIGN if is_main and stop == stops[0]):
            path.parent.mkdir(exist_ok=True)
            path.write_text("mine")
    trial.train(name)
    if is_main:
        trial.assert_same_run(name, straight)
        assert all((trial.folder / name / foreign).read_text() == "mine" for foreign in FOREIGN)


def fork(trial, straight, name):
    """Resume in the middle of a run. Returns whether there was a checkpoint with a note."""
    notes = sorted((trial.folder / straight).rglob("note-*.json"))
    if notes:
        note = trial.chance.choice(notes)
        trial.train(name, resume=note.with_name(note.stem.replace("note", "step")))
        assert "The resume reproduced" in trial.feedback.verdict, trial.feedback.verdict
    return bool(notes)


def proves_its_resume(trial, straight):
    if fork(trial, straight, f"{straight}-forked") and os.environ.get("RANK", "0") == "0":
        trial.assert_close(f"{straight}-forked", straight, trial.tolerance_of_resume)


def neutral_settings_leave_the_weights(trial):
    """Returns the run without them."""
    drawn, bare = trial.drawn, trial.drawn.without("neutral")
    bare = bare.without("auto").plus("one-micro-batch") if "auto" in bare else bare
    if bare == drawn:
        return bare, "straight"
    trial.train("bare", drawn=bare)
    trial.assert_close("straight", "bare", trial.tolerance if "rounds" in drawn else 0)
    return bare, "bare"


def equals_a_plain_loop(trial, bare, name):
    plain = bare.without("own")
    if "own" in plain:
        return
    if plain != bare:
        trial.train(name := "plain", drawn=plain)
    task, config = trial.parse(name, drawn=plain)
    with warnings.catch_warnings(action="ignore"):  # of a scheduler's step after a skipped one
        trial.assert_close(train_plainly(task, config, config.micro_batches), name, ROUNDING)


def repeats_its_numbers(trial, steps):
    run, drawn = trial.folder / "straight", trial.drawn
    task, _ = trial.parse("straight")
    loaded = accel_train.load_model(run / "model.safetensors", type(task))
    trial.assert_close(dict(loaded.state_dict()), "straight", 0)
    if "16-bits" not in drawn:
        points = Points(5, 4)
        predicted = accel_train.predict(run, type(task), points)["y"]
        torch.testing.assert_close(predicted, loaded(points.x).detach(), equal_nan=True)
    if "loop" not in drawn or "copied-loop" in drawn:  # a replay takes the loop from beside the task
        with redirect_stdout(io.StringIO()) as said:
            replay(run, trial.chance.randint(3, steps))
        assert "does not reproduce" not in said.getvalue(), said.getvalue()
    for _ in accel_train.run(*parse_command(words(trial.task, run, "--eval-only --log.level warning"), "radiance")):
        raise AssertionError("it trains")
    assert results(run / "eval")["test/loss"] == pytest.approx(results(run)["test/loss"], rel=1e-6, nan_ok=True)


def agrees_when_launched(trial):
    """On two processes, or on the stand-in for a GPU."""
    drawn = trial.drawn
    processes, environment = (2, {}) if "two" in drawn else (1, on_gpu())
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), str(ROOT)])
    job = Job("drawn", trial.folder, [drawn], processes, env=environment, script=Path(__file__))
    try:
        job.succeed()
    finally:
        job.kill()
    if (refusal := trial.folder / "refused.json").exists():
        raise RefusedPair(*json.loads(refusal.read_text()))
    if "two" in drawn and "shards" not in drawn and fork(trial, "launched", "moved") and "coupled" not in drawn:
        trial.assert_close("moved", "straight", trial.tolerance)
    if "coupled" not in drawn and ("two" in drawn or not any(tag in drawn for tag in ("random", "data", "16-bits"))):
        trial.assert_close("launched", "straight", trial.tolerance)
        here, there = (results(trial.folder / name)["test/loss"] for name in ("straight", "launched"))
        assert there == pytest.approx(here, rel=30 * trial.tolerance, nan_ok=True)


def hold_to_the_laws(drawn, folder):
    """Returns the row of the table that refuses the draw, or None."""
    trial = Trial(drawn, folder)
    SEEN.clear()
    try:
        trial.train_start()
        steps = trial.train("straight")
        if "launched" in drawn:
            agrees_when_launched(trial)
        else:
            resumes_from_every_step(trial, "straight", steps)
            proves_its_resume(trial, "straight")
        equals_a_plain_loop(trial, *neutral_settings_leave_the_weights(trial))
        if "compile" not in drawn:
            repeats_its_numbers(trial, steps)
    except RefusedPair as refusal:
        assert drawn.may_be_refused, refusal
        return refusal.name
    return None


if __name__ == "__main__":
    launched = Trial(Draw.of(sys.argv[-1]), Path(sys.argv[3]))
    try:
        resumes_from_every_step(launched, "launched", launched.train("launched"))
        if dist.is_initialized():
            dist.barrier()
        proves_its_resume(launched, "launched")
    except RefusedPair as error:
        (launched.folder / "refused.json").write_text(json.dumps(error.args))
