"""Run the product: in this process where a real one adds nothing, else as real processes."""

import atexit
import gc
import html
import json
import multiprocessing
import os
import resource
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import stand_in
import torch
from safetensors.torch import load_file

import accel_train
from accel_train.commands.flags import parse_command
from accel_train.reporting import charts

ROOT = Path(__file__).parents[1]
TASKS = ROOT / "tests" / "tasks.py"
FIXTURES = ROOT / "tests" / "fixtures"


def words(task, out, flags):
    """`task` is a class of tasks.py, a recipe or file.py:Class; `flags` is a string or a list."""
    reference = f"{TASKS}:{task}" if task[0].isupper() else task
    return [reference, "--out", str(out), *(flags.split() if isinstance(flags, str) else map(str, flags))]


def steps(task, out, flags="", loop=None):
    return accel_train.run(*parse_command(words(task, out, flags), "radiance"), loop)


def train(task, out, flags="", stop_at=None, loop=None):
    """In this process, through the real flags."""
    for step in steps(task, out, flags, loop):
        if step.step == stop_at:
            step.request_stop()
    return out


def fit(task, out, stop_at=None, **settings):
    """In this process, for a task object."""
    for step in accel_train.run(task, accel_train.configure(task, out=out, **settings)):
        if step.step == stop_at:
            step.request_stop()
    return out


def free_ports(count):
    """Each is held until all are chosen, or the system might give one twice."""
    with ExitStack() as held:
        probes = [held.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def free_port():
    return free_ports(1)[0]


def launcher(config, *options):
    file = ["--config_file", ROOT / "launch_configs" / f"{config}.yaml"] if config else []
    return [sys.executable, "-m", "accelerate.commands.launch", *file, "--main_process_port", free_port(), *options]


def forked_launcher(config, *options):
    """The same launcher without its imports' seconds. What it launches still starts in a new interpreter."""
    return launcher(config, *options)[1:]


def skip_charts():
    """Thousands of tiny runs would spend most of their time on charts. The report's own tests draw them."""
    charts.line_chart = lambda title, *_: f"<figcaption>{html.escape(title)}</figcaption>"


def skip_flushing():
    """Only a power cut loses what is not flushed. The descriptor is still checked."""
    os.fsync = os.fstat


def _run_script(arguments, environment, log, folder, file_limit):
    gc.freeze()  # a full collection would copy every page of the server's imports
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    skip_charts()
    skip_flushing()
    if "STAND_IN" in environment:
        stand_in.install()
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    if file_limit:
        sys.dont_write_bytecode = True  # or the limit would leave a truncated file for later imports
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")


def on_gpu(**more):
    """The environment of a `Job` on this machine's GPUs or, if it has none, on the stand-in."""
    if torch.cuda.is_available():
        return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES"), "ACCELERATE_USE_CPU": None} | more
    return {"STAND_IN": 1, "CUDA_VISIBLE_DEVICES": "0,1", "ACCELERATE_USE_CPU": None} | more


class Forked:
    """Like `Popen`, from a server that has only done the imports: they would take most of each launch's time."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["accel_train.loop", "torch._dynamo", "torch.utils.tensorboard", "torch.distributed.fsdp"]
        )
        self.process = context.Process(target=_run_script, args=arguments)
        self.process.start()
        self.pid, self.kill = self.process.pid, self.process.kill

    def poll(self):
        return self.process.exitcode

    def wait(self, seconds=None):
        self.process.join(seconds)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("train.py", seconds)
        return self.poll()


class Job:
    """Real processes. They start through an interpreter or a launcher only `via` one, since that costs seconds."""

    def __init__(self, task, out, flags="", processes=1, via=None, env=None, script=ROOT / "train.py", file_limit=None):
        self.marks, self.count = Path(tempfile.mkdtemp(prefix="marks-")), processes
        atexit.register(shutil.rmtree, self.marks, ignore_errors=True)
        self.log = self.marks / "output"
        self.log.touch()
        environment = {**os.environ, "MARKS": self.marks, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""} | (
            env or {}
        )
        environment = {key: str(value) for key, value in environment.items() if value is not None}
        arguments = [*map(str, via or []), str(script), *words(task, out, flags)]
        if arguments[0] == sys.executable:
            with self.log.open("ab") as log:
                self.processes = [
                    subprocess.Popen(arguments, env=environment, stdout=log, stderr=log, start_new_session=True)
                ]
            return
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(processes)}
        # NCCL takes two processes on one GPU only if it believes them to be on two machines.
        shared |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        is_gpu_shared = torch.cuda.device_count() == 1 or environment.get("CUDA_VISIBLE_DEVICES", ",").count(",") == 0
        ranks = [
            shared | {"RANK": str(n), "LOCAL_RANK": str(n)} | ({"NCCL_HOSTID": f"host-{n}"} if is_gpu_shared else {})
            for n in range(processes)
        ]
        places = [{}] if via or processes == 1 else ranks
        self.processes = [Forked(arguments, environment | place, self.log, os.getcwd(), file_limit) for place in places]

    @property
    def output(self):
        return self.log.read_text()

    def trainers(self):
        """(pid, world size, threads) of each training process of a task of tasks.py."""
        return [tuple(map(int, path.read_text().split())) for path in sorted(self.marks.glob("process-*"))]

    def family(self):
        members = []
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                members += [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        return members

    def wait_until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.output
            assert self.processes[0].poll() is None, self.output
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
            with suppress(psutil.NoSuchProcess):
                process.kill()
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
