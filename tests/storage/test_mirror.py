"""The mirror, against a real S3 server (SeaweedFS) on loopback."""

import json
import shutil
import subprocess
import threading
import time

import pytest
from launching import assert_close, assert_same_run, checkpoints, free_ports, records, results, steps, train

from accel_train import UserError
from accel_train.storage.mirror import Remote

FLAGS = "--steps 30 --checkpoint.every 5 --checkpoint.keep 2 --task.dropout 0.2 --eval.every 5"


class Server:
    def __init__(self, folder):
        self.folder = folder
        identity = {"name": "test", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self.ports["s3.port"]

    def start(self):
        options = [f"-{name}={port}" for name, port in self.ports.items()]
        options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={self.folder}", f"-s3.config={self.folder}/s3.json"]
        options += ["-master.volumeSizeLimitMB=256", "-volume.max=50", "-master.telemetry=false", "-s3.port.iceberg=0"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                ["weed", "server", "-s3", *options], stdout=log, stderr=log, cwd=self.folder
            )
        deadline = time.monotonic() + 90
        while True:
            try:
                fs = Remote("s3://runs").fs
                fs.makedirs("runs", exist_ok=True)
                fs.pipe_file("runs/probe", b"up" * 1000)
                return
            except Exception:
                assert time.monotonic() < deadline, (self.folder / "log").read_text()
                assert self.process.poll() is None, (self.folder / "log").read_text()
                time.sleep(0.3)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH")
    server = Server(tmp_path_factory.mktemp("s3"))
    settings = {
        "ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "ACCESS_KEY_ID": "key",
        "SECRET_ACCESS_KEY": "secret",
    }
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true", "MAX_ATTEMPTS": "1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    server.start()
    yield server
    server.kill()


def test_empty_disk_resumes_from_s3_also_after_the_server_went_away_in_mid_upload(server, out, other, capsys):
    flags = f"{FLAGS} --task.width 1500 --eval.best mse --checkpoint.remote s3://runs/a"
    remote = Remote("s3://runs/a")
    train("Regression", out, flags, stop_at=10)
    assert remote.whole_steps()[-1] == 10

    for step in steps("Regression", out, flags):
        if step.step == 16:
            while 15 not in remote.listing():
                time.sleep(0.005)
            server.kill()
        if step.step == 22:
            step.request_stop()
    assert checkpoints(out)[-1] == 22
    assert "Could not mirror" in capsys.readouterr().err

    shutil.rmtree(out)
    with pytest.raises(UserError, match="Cannot reach"):
        train("Regression", out, flags)
    server.start()
    assert remote.listing()[15] is False
    train("Regression", out, flags)
    assert "Fetched step-00000010" in capsys.readouterr().out
    assert_same_run(out, train("Regression", other, flags.split(" --checkpoint.remote")[0]))
    assert remote.whole_steps() == checkpoints(out)
    assert json.loads(remote.fs.cat_file("runs/a/results.json")) == results(out)


def test_damaged_mirror_falls_back_and_fresh_sets_it_aside(out, other, tmp_path):
    flags = f"{FLAGS} --checkpoint.remote file://{tmp_path}/mirror"
    train("Regression", out, flags, stop_at=20)
    (tmp_path / "mirror/checkpoints/step-00000020/optimizer.bin").write_bytes(b"")
    shutil.rmtree(out)
    assert_same_run(train("Regression", out, flags), train("Regression", other, FLAGS))
    train("Regression", out, f"{flags} --fresh --steps 5")
    assert checkpoints(tmp_path / "mirror") == [5]
    assert list(tmp_path.glob("mirror/set-aside/*/checkpoints/step-00000030"))


def test_mirror_of_another_run_is_refused(out, other, tmp_path):
    flags = f"{FLAGS} --checkpoint.remote {tmp_path}/mirror"
    train("Regression", out, flags)
    train("Regression", other, FLAGS, stop_at=5)
    with pytest.raises(UserError, match="holds another run"):
        train("Regression", other, flags)
    train("Regression", other, FLAGS)
    with pytest.raises(UserError, match="holds another run"):
        train("Regression", other, flags)  # finished: it would only bring its mirror up to date
    with pytest.raises(UserError, match="holds another run"):
        train("Regression", tmp_path / "branch", f"{flags} --resume {out}/checkpoints/step-00000025")
    stored = [(folder / "checkpoints/step-00000030/state.json").read_text() for folder in (out, tmp_path / "mirror")]
    assert checkpoints(tmp_path / "mirror") == [25, 30]
    assert stored[0] == stored[1]


def test_empty_disk_resumes_in_the_right_phase(out, other, tmp_path):
    flags = "--phases a steps=6 b steps=6,optim.lr=0.1 --log.every 2"
    train("Regression", out, f"{flags} --checkpoint.remote {tmp_path}/mirror", stop_at=9)
    shutil.rmtree(out)
    done = [step.step for step in steps("Regression", out, f"{flags} --checkpoint.remote {tmp_path}/mirror")]
    assert done == [10, 11, 12]
    assert_close(out, train("Regression", other, flags), tolerance=0)
    assert records(out) == records(other)


def test_key_that_may_not_create_the_bucket_still_mirrors(out, other, monkeypatch):
    memory = pytest.importorskip("fsspec.implementations.memory")

    def refuse(*_, **__):
        raise PermissionError("Access Denied")

    monkeypatch.setattr(memory.MemoryFileSystem, "makedirs", refuse)
    train("Regression", out, f"{FLAGS} --checkpoint.remote memory://shared-bucket/mine")
    assert Remote("memory://shared-bucket/mine").whole_steps() == [25, 30]


def test_mistyped_bucket_is_refused_and_not_created(server, out):
    with pytest.raises(UserError, match="there is no bucket 'rnus'"):
        train("Regression", out, "--steps 2 --checkpoint.remote s3://rnus/run")
    assert Remote("s3://runs").fs.ls("") == ["runs"]


def test_upload_starts_once_when_a_checkpoint_and_a_step_both_ask_for_it(tmp_path, monkeypatch):
    """With a second start, the run could wait for a thread that has died, and end before its upload."""
    start, started = threading.Thread.start, []

    def start_slowly(thread):
        if thread.name == "mirror":
            started.append(thread)
            time.sleep(0.5)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_slowly)
    train("Measured", tmp_path / "run", f"--steps 8 --checkpoint.every 4 --checkpoint.remote file://{tmp_path}/remote")
    assert len(started) == 1
    assert (tmp_path / "remote/results.json").read_bytes() == (tmp_path / "run/results.json").read_bytes()
