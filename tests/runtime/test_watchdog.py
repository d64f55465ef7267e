"""A run that stands still says who stands where, and slow work is not taken for a hang."""

import os
import signal

import pytest
from launching import ROOT, Job

DIFFERING = f"{ROOT}/tests/cluster_tasks.py:Differing"
SHORT = "--distributed.timeout-minutes 0.05"


@pytest.mark.parametrize("processes", [1, 2])
def test_stuck_process_is_named_with_its_place_and_stacks(out, processes):
    stuck = processes - 1
    job = Job("Regression", out, "--distributed.timeout-minutes 0.1", processes, env={"FAULT": f"step 5 hang {stuck}"})
    job.wait_until(lambda: "the stacks of all its threads" in job.output)
    job.kill()
    assert "Step 6 has taken" in job.output
    assert f"process {stuck}: is in fault (tasks.py:" in job.output
    assert processes == 1 or "process 0: is in the backward pass, or waits" in job.output
    assert "in losses" in (out / "logs" / f"process-{stuck}.log").read_text()


def test_stop_signal_that_cannot_be_served_is_explained(out, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import runpy\nfrom accel_train.runtime import watchdog\nwatchdog.SECONDS_TO_STOP = 0.5\n"
        f"runpy.run_path('{ROOT}/train.py', run_name='__main__')"
    )
    job = Job("Regression", out, env={"FAULT": "step 5 hang"}, script=script)
    job.wait_until((job.marks / "hanging").exists)
    os.kill(job.processes[0].pid, signal.SIGTERM)
    job.wait_until(lambda: "the stacks of all its threads" in job.output)
    job.kill()
    assert "SIGTERM has come" in job.output
    assert "is in fault (tasks.py:" in job.output


@pytest.mark.parametrize(("way", "rank"), [("slow data", 0), ("slow evaluation", 0)])
def test_slow_work_outside_the_steps_does_not_time_out(out, way, rank):
    output = Job(DIFFERING, out, f"--steps 2 {SHORT}", 2, env={"ODD": way, "ODD_RANK": rank}).succeed().output
    assert "Warning" not in output


def test_persistently_slow_process_is_named_once(out):
    output = Job(DIFFERING, out, "--steps 40 --log.every 4", 2, env={"ODD": "slow steps"}).succeed().output
    assert output.count("Process 1 is persistently slow, mostly in computing") == 1


def test_evaluation_that_makes_no_progress_is_reported(out):
    flags = "--steps 1 --eval.batch-size 2 --distributed.timeout-minutes 0.04"
    job = Job("Measured", out, flags, env={"FAULT": "metrics 5 hang"})
    job.wait_until(lambda: "the stacks of all its threads" in job.output)
    job.kill()
    assert "Warning: Evaluation has finished no batch of the val set" in job.output
