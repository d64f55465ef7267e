"""What is printed, and where it cannot be."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass

import pytest
from launching import ROOT, fit, results, words
from tasks import Regression


@pytest.mark.parametrize("ending", ["| head -1", ">&-", ""])
def test_closed_pipe_or_a_narrow_encoding_changes_neither_results_nor_status(tmp_path, ending):
    out = tmp_path / "опыт 1"
    command = shlex.join([sys.executable, str(ROOT / "train.py"), *words("Regression", out, "--steps 30")])
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONUNBUFFERED": ""}
    shell = ["bash", "-c", f"{command} {ending}; exit ${{PIPESTATUS[0]}}"]
    done = subprocess.run(shell, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert results(out)["step"] == 30
    if not ending:
        assert f"tensorboard --logdir '{tmp_path}/???? 1/tensorboard'" in done.stdout


def test_skipped_step_gets_a_short_warning_and_is_counted_at_the_end(out, capsys):
    @dataclass
    class Failing(Regression):
        def losses(self, model, batch, progress):
            return {name: term / (progress.step != 1) for name, term in super().losses(model, batch, progress).items()}

    fit(Failing(), out, steps=3, batch_size=128, micro_batch_size=8)
    printed = capsys.readouterr()
    assert len(re.search(r"Skipped step 2.*", printed.err)[0]) < 300
    assert re.search(r"Finished at step 3.*1 step skipped", printed.out)
