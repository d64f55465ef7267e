"""`make test-gpu`: all tests and measurements for a GPU, the most valuable first, in limited time, into one file.

Without a GPU it runs on the tests' stand-in, at toy sizes, whose times mean nothing.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple, TextIO

import tyro
from turns import kill_with_children

ROOT = Path(__file__).parents[1]
MACHINE = (
    "import accelerate, sys, torch; names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()));"
    "print(*names, f'Python {sys.version.split()[0]}', f'torch {torch.__version__}', "
    "f'Accelerate {accelerate.__version__}', sep=', '); sys.exit(0 if torch.cuda.is_available() else 3)"
)

TOY = {"STAND_IN": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "0", "OMP_NUM_THREADS": "1"}


class Stage(NamedTuple):
    title: str
    arguments: str
    least_seconds: float
    """Earlier stages leave it so many of nine minutes, and may take all the rest."""


def stages(is_real: bool) -> list[Stage]:
    # Each test is named as it ends, and so is a failure's cause, since the stage may be cut short.
    tests = f"-m pytest -n {min(8, os.cpu_count() or 1)} --dist worksteal -v --tb=short --no-header -p no:cacheprovider"
    first = "tests/gpu/test_promises_on_kernels.py"
    steps = "benchmarks/bench.py --parts gpu-steps --works"
    return [
        Stage("The promises on real kernels, and over NCCL", f"{tests} {first}", 0),
        Stage("Time per step: small models", f"{steps} {'mlp poser' if is_real else 'mlp'}", 80),
        Stage("One view of splats", "benchmarks/splat_view.py", 25),
        Stage("Each recipe's step", f"benchmarks/recipe_steps.py {'' if is_real else '--recipes radiance text'}", 60),
        Stage("Time per step: large models", f"{steps} gpt2 resnet {'' if is_real else '--loops accel-train'}", 80),
        Stage("The other device tests", f"{tests} tests/gpu --ignore {first}", 70),
        Stage("The examples", f"{tests} tests/libraries/test_parity.py -k on_the_device", 20),
        *([Stage("A checkpoint's stall", "benchmarks/bench.py --parts checkpoint --rounds 1", 10)] if is_real else []),
    ]


def say(text: str, file: TextIO) -> None:
    for target in (sys.stdout, file):
        print(text, end="", file=target, flush=True)


def run_stage(stage: Stage, seconds: float, environment: dict[str, str], file: TextIO) -> str:
    command = [sys.executable, *stage.arguments.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, **pipes)

    def copy_results() -> None:
        for line in process.stdout:
            if line.strip() and not (
                line.startswith("tests/") and "::" in line
            ):  # pytest also names each test as it begins
                say(line, file)

    # In a thread: a process that the stage leaves behind may keep the pipe open.
    (copying := threading.Thread(target=copy_results, daemon=True)).start()
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "cut short"
    finally:
        kill_with_children(process.pid)
        copying.join(1)


def main(out: Path = Path("gpu-results.txt"), minutes: float | None = None) -> None:
    """Without `minutes`, it takes under nine on a GPU, and has no limit on the stand-in."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    began = time.monotonic()
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    environment["TEARDOWN_CUPTI"] = "1"  # or the profiler would slow all that is timed after it
    environment["MAY_BE_CUT_SHORT"] = "1"
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    machine = subprocess.run([sys.executable, "-c", MACHINE], stdout=subprocess.PIPE, text=True)
    if machine.returncode not in (0, 3) or (machine.returncode and os.path.exists("/dev/nvidiactl")):
        sys.exit(f"{sys.executable} lacks torch or Accelerate, or its torch cannot use this machine's GPU.")
    is_real = machine.returncode == 0
    minutes = minutes or (8.8 if is_real else 1000)
    deadline, outcomes = began + 60 * minutes, {}
    with out.open("w", encoding="utf-8") as file:
        say(f"{'' if is_real else 'No GPU, so the stand-in. '}{machine.stdout}", file)
        for number, stage in enumerate(planned := stages(is_real)):
            start = time.monotonic()
            seconds = deadline - start - sum(later.least_seconds for later in planned[number + 1 :]) * minutes / 9
            is_toy = not is_real and stage.arguments.startswith("benchmarks")  # the tests choose their device
            say(f"\n## {stage.title}\n", file)
            outcome = run_stage(stage, seconds, environment | (TOY if is_toy else {}), file)
            outcomes[stage.title] = outcome, time.monotonic() - start
        say("\n## Summary\n", file)
        for title, (outcome, seconds) in outcomes.items():
            say(f"{outcome:10}{seconds:5.0f} s  {title}\n", file)
    sys.exit(any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    tyro.cli(main)
