"""webdataset's and Hugging Face's streams: each sample once, on two processes with two workers, across a kill."""

import json
import os
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
from launching import ROOT, Job, assert_close, results
from stream_tasks import COUNT, Numbers, sample, written_down

from accel_train import Data

HELD_OUT, SHARDS = 11, 4


def of_shards(folder, name):
    import webdataset

    urls = sorted(map(str, folder.glob(f"{name}-*.tar")))
    stream = webdataset.WebDataset(urls, shardshuffle=False, nodesplitter=webdataset.split_by_node)
    return stream.shuffle(5, rng=random).map(lambda record: sample(int(record["cls"])))


def of_lines(folder, name):
    import datasets

    files = sorted(map(str, folder.glob(f"{name}-*.jsonl")))
    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    return stream.map(lambda row: sample(row["number"]))


def of_lines_by_node(folder, name):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(of_lines(folder, name), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


@dataclass
class RealStream(Numbers):
    folder: Path = Path()

    def build_data(self):
        train, val = (globals()[self.stream](self.folder, name) for name in ("train", "val"))
        return Data(train, val, splits_itself=self.splits_itself)


@pytest.fixture
def launch(tmp_path):
    import webdataset

    for name, count in {"train": COUNT, "val": HELD_OUT}.items():
        for shard in range(SHARDS):
            numbers = range(shard, count, SHARDS)
            (tmp_path / f"{name}-{shard}.jsonl").write_text("".join(json.dumps({"number": n}) + "\n" for n in numbers))
            with webdataset.TarWriter(str(tmp_path / f"{name}-{shard}.tar")) as writer:
                for number in numbers:
                    writer.write({"__key__": f"{number:04}", "cls": number})

    def launch(name, flags, kill_after=0):
        (seen := tmp_path / f"seen-{name}-{kill_after}").mkdir()
        flags += f" --task.folder {tmp_path} --steps 12 --workers 2 --checkpoint.every 5"
        environment = {"SEEN": seen, "KILL_AFTER": kill_after, "HF_HOME": tmp_path / "cache", "HF_HUB_OFFLINE": 1}
        environment["PYTHONPATH"] = ROOT / "tests/data"
        script = ROOT / "tests/train_until_step.py"
        return Job(f"{__file__}:RealStream", tmp_path / name, flags, 2, script=script, env=environment), seen

    return launch


@pytest.mark.parametrize(
    "flags", ["of_shards --task.splits-itself", "of_lines", "of_lines_by_node --task.splits-itself"]
)
def test_each_sample_comes_once_across_a_kill(launch, tmp_path, flags):
    flags = f"--task.stream {flags}"
    job, before = launch("killed", flags, kill_after=7)
    job.fail()
    job, after = launch("killed", flags)
    assert "Resuming" in job.succeed().output
    first, second = written_down(before, "trained"), written_down(after, "trained")
    # Steps 1 to 7, and 6 to 12: the resume takes back the two steps after the checkpoint.
    assert (len(first), len(second)) == (28, 28)
    assert {*first, *second} == set(range(COUNT))
    assert len({*first} & {*second}) == 8
    assert written_down(after, "scored") == list(range(HELD_OUT))
    assert results(tmp_path / "killed")["val/number"] == 5
    launch("whole", flags)[0].succeed()
    assert_close(tmp_path / "killed", tmp_path / "whole", tolerance=0)


@pytest.mark.parametrize("stream", ["of_shards", "of_lines_by_node"])
def test_stream_that_splits_itself_unannounced_is_refused(launch, stream):
    job, seen = launch("run", f"--task.stream {stream}")
    assert "Data(splits_itself=True)" in job.fail().output
    assert not written_down(seen, "trained")
