"""Run the product: in this process where a real one adds nothing, else as real processes."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

import accel_train
from accel_train.flags import parse_command

ROOT = Path(__file__).parents[1]
TASKS = ROOT / "tests" / "tasks.py"


def words(task, out, flags):
    """`task` is a class of tasks.py, a recipe or file.py:Class; `flags` is a string or a list."""
    reference = f"{TASKS}:{task}" if task[0].isupper() else task
    return [reference, "--out", str(out), *(flags.split() if isinstance(flags, str) else map(str, flags))]


def steps(task, out, flags=""):
    return accel_train.run(*parse_command(words(task, out, flags), "radiance"))


def train(task, out, flags="", stop_at=None):
    """In this process, through the real flags."""
    for step in steps(task, out, flags):
        if step.step == stop_at:
            step.request_stop()
    return out


def fit(task, out, stop_at=None, **settings):
    """In this process, for a task object."""
    for step in accel_train.run(task, accel_train.configure(task, out=out, **settings)):
        if step.step == stop_at:
            step.request_stop()
    return out


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(config, *options):
    file = ["--config_file", ROOT / "launch_configs" / f"{config}.yaml"] if config else []
    return [sys.executable, "-m", "accelerate.commands.launch", *file, "--main_process_port", free_port(), *options]


class Job:
    """Real processes. Several start through `accelerate launch` only if asked: a launcher costs seconds."""

    def __init__(self, task, out, flags="", processes=1, via=None, env=None, script=ROOT / "train.py", **popen):
        self.marks, self.count = Path(tempfile.mkdtemp(prefix="marks-")), processes
        self.log = self.marks / "output"
        environment = {**os.environ, "MARKS": str(self.marks), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        environment = {key: value for key, value in (environment | (env or {})).items() if value is not None}
        places = [{}]
        if processes > 1 and not via:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": processes}
            places = [shared | {"RANK": n, "LOCAL_RANK": n, "LOCAL_WORLD_SIZE": processes} for n in range(processes)]
        command = [*map(str, via or [sys.executable]), str(script), *words(task, out, flags)]
        with self.log.open("ab") as log:
            self.processes = [
                subprocess.Popen(
                    command,
                    env={key: str(value) for key, value in (environment | place).items()},
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    **popen,
                )
                for place in places
            ]

    @property
    def output(self):
        return self.log.read_text()

    def trainers(self):
        """(pid, world size, threads) of each training process of a task of tasks.py."""
        return [tuple(map(int, path.read_text().split())) for path in sorted(self.marks.glob("process-*"))]

    def family(self):
        parents = [psutil.Process(process.pid) for process in self.processes]
        return parents + [child for parent in parents for child in parent.children(recursive=True)]

    def wait_until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline and self.processes[0].poll() is None, self.output
            time.sleep(0.01)

    def wait(self, seconds=240):
        try:
            codes = [process.wait(seconds) for process in self.processes]
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"The job hangs:\n{self.output}") from None
        self.status = max(codes, key=abs)
        assert all(world == self.count for _, world, _ in self.trainers()), "wrong world size"
        return self

    def succeed(self):
        assert self.wait().status == 0, self.output
        return self

    def fail(self):
        assert self.wait().status != 0, self.output
        return self

    def kill(self):
        for process in self.family():
            try:
                process.kill()
            except psutil.NoSuchProcess:
                continue
        for process in self.processes:
            process.wait()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def weights(out, name="model.safetensors"):
    return load_file(Path(out) / name)


def records(out):
    """Without timings, which differ from launch to launch."""
    lines = (Path(out) / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if not key.startswith("perf/")} for line in lines]


def curve(out, key):
    return {record["step"]: record[key] for record in records(out) if key in record}


def results(out):
    return json.loads((Path(out) / "results.json").read_text())


def checkpoints(out):
    return [int(path.name[5:]) for path in sorted(Path(out).glob("checkpoints/step-*"))]


def board_events(out):
    """(tag, step) of everything in TensorBoard's files, read without its own purging."""
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    files = sorted(Path(out).glob("tensorboard/events*"))
    events = [event for file in files for event in EventFileLoader(str(file)).Load()]
    return [(value.tag, event.step) for event in events for value in event.summary.value]


def assert_close(first, second, tolerance=1e-5):
    first, second = (side if isinstance(side, dict) else weights(side) for side in (first, second))
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=tolerance)


def assert_same_run(first, second):
    assert_close(first, second, tolerance=0)
    assert records(first) == records(second)
    assert results(first) == results(second)
    assert board_events(first) == board_events(second)
