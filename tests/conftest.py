import gc
import os
import signal

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# As in the launched processes, so that a run here and a run there agree bit for bit.
torch.set_num_threads(1)
os.environ["ACCELERATE_USE_CPU"] = "true"

# The test workers already fill the cores, and torch.compile's own pool would import torch once more in each process.
os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
# On a GPU, and so on the stand-in, transformers would fetch kernels from the hub. No test downloads anything.
os.environ["USE_HUB_KERNELS"] = "0"

# Each launched process would inherit an ignored SIGHUP under nohup, and an ignored SIGINT in a script's background job.
# A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported, which the server of forks does


def pytest_collection_modifyitems(items):
    gc.freeze()  # or each full collection goes through all that was imported
    # Near the end, a slow test would leave the other test workers idle.
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture(scope="session", autouse=True)
def line_chart():
    from launching import charts, skip_charts

    real = charts.line_chart
    skip_charts()
    return real


@pytest.fixture(scope="session", autouse=True)
def _without_flushing():
    from launching import skip_flushing

    skip_flushing()


@pytest.fixture
def with_charts(line_chart, monkeypatch):
    monkeypatch.setattr("accel_train.reporting.charts.line_chart", line_chart)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def other(tmp_path):
    return tmp_path / "other"


def pytest_runtest_logreport(report):
    """pytest itself gives the causes of failures and skips only at its end."""
    if not report.passed and os.environ.get("MAY_BE_CUT_SHORT") and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.longrepr[2] if report.skipped else report.longreprtext[-3000:]}", flush=True)
