"""`accel-train check TASK [flags]`: short real runs and probes of a task, each in a fresh process."""

import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

from accel_train.base.errors import counted
from accel_train.commands.check import probes, runs
from accel_train.commands.check.findings import Finding, judge_settings
from accel_train.commands.check.trials import NotDeterministic, Trials
from accel_train.commands.flags import parse_command
from accel_train.config.task_lookup import copied_loop, task_name

USAGE = """usage: accel-train check [RECIPE | file.py:Class] [flags]

Tries a task, task.py by default, for the faults that make runs quietly wrong. The flags are those of training.
It takes a few steps at a small batch size and keeps nothing. The exit status is 1 if it finds a fault."""


def check(arguments: list[str]) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(prefix="accel-train-check-") as folder:
        trials = Trials(arguments, Path(folder))
        whole, stopped = trials.together((runs.uninterrupted, "whole"), (runs.first_half, "resumed"))
        cause = whole.text if isinstance(whole, NotDeterministic) else None
        if cause:
            trials = Trials(arguments, Path(folder) / "again", is_strict=False)
            whole, stopped = trials.together((runs.uninterrupted, "whole"), (runs.first_half, "resumed"))
        if isinstance(whole, Finding):  # the task does not run at all
            yield whole
            return
        resumed, probed = trials.together((runs.second_half, "resumed"), (probes.probe, "probe"))
        pair = trials.on_two_processes(runs.second_half, "pair")
        failures = [outcome for outcome in (stopped, resumed) if isinstance(outcome, Finding)]
        yield failures[0] if failures else runs.judge_resume(whole, stopped, resumed, cause)
        yield pair if isinstance(pair, Finding) else runs.judge_process_count(whole, pair)
        yield from [probed] if isinstance(probed, Finding) else probed
        yield from whole.findings
        yield from dict.fromkeys([*whole.hazards, *(() if isinstance(pair, Finding) else pair.hazards)])
        yield from judge_settings(*parse_command(arguments, "task.py", copied_loop))


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return
    task, _ = parse_command(arguments, "task.py", copied_loop)
    print(f"Checking {task_name(type(task))}...", flush=True)
    verdicts = []
    for finding in check(arguments):
        verdicts.append(finding.verdict)
        print(f"{finding.verdict:7} {finding.topic}: {finding.text}")
        if finding.fix:
            print(textwrap.indent(f"Fix: {finding.fix}", " " * 8))
    faults, unknown = verdicts.count("FAULT"), verdicts.count("unknown")
    summary = f"{counted(faults, 'fault')} found." if faults else "No faults found."
    print(f"{summary} {unknown} could not be checked." if unknown else summary)
    if faults:
        sys.exit(1)
