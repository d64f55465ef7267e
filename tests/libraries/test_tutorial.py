"""docs/tutorial.md as one shell session. Only the pretrained model and the launcher's port are others."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from launching import ROOT, assert_close, assert_same_run, curve, free_port, results, weights


def without_numbers(text):
    return re.sub(r"\d[\d.,:e+-]*", "#", text)


@pytest.mark.slow
def test_tutorial_works_as_written(tmp_path, hub):
    page = (ROOT / "docs" / "tutorial.md").read_text().replace("distilbert/distilgpt2", str(hub / "causal"))
    page = page.replace("accelerate launch", f"accelerate launch --main_process_port {free_port()}")
    script, expected = ["set -e"], []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "text":
            expected += block.splitlines()
        elif language == "python":
            target = f"cat > {name[1]}" if (name := re.match(r"# (\w+\.py)", block)) else "python"
            script.append(f"{target} <<'END'\n{block}END")
        else:
            script.append(block)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(["bash", "-c", "\n".join(script)], cwd=tmp_path, env=environment, **options)
    assert done.returncode == 0, done.stdout
    assert not [line for line in expected if without_numbers(line) not in without_numbers(done.stdout)], done.stdout

    runs = tmp_path / "spiral" / "runs"
    assert results(runs / "first")["val/accuracy"] > 0.95
    assert "To blame: train sample 417." in done.stdout
    assert_same_run(runs / "killed", runs / "whole")
    assert_close(runs / "one", runs / "two", tolerance=1e-3)
    assert curve(runs / "tuned", "val/loss")[20] < curve(runs / "tuned", "val/loss")[0]
    assert all("lora" in name for name in weights(runs / "tuned"))
