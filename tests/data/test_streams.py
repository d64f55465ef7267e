"""Streams that split themselves, and those that know their own position."""

import sys
from pathlib import Path

import pytest
from launching import Job, assert_close, assert_same_run, fit, results, train
from stream_tasks import COUNT, Numbers, OneShard, OwnShuffle, Placed, Unsplit, sample, written_down
from torch.utils.data import get_worker_info

from accel_train import UserError

TASK = f"{Path(__file__).with_name('stream_tasks.py')}:Numbers"


@pytest.fixture
def seen(tmp_path, monkeypatch):
    monkeypatch.setenv("SEEN", str(folder := tmp_path / "seen"))
    folder.mkdir()
    return folder


def test_stream_that_splits_by_process_is_refused_with_the_remedy(out, seen):
    output = Job(TASK, out, "--task.stream ByProcess --steps 4", processes=2).fail().output
    assert "gives each process other samples" in output
    assert "Data(splits_itself=True)" in output
    assert not written_down(seen, "trained")


def test_stream_with_its_own_shuffle_is_refused_with_two_workers(out):
    with pytest.raises(UserError, match="other samples to each reader"):
        train(TASK, out, "--task.stream OwnShuffle --steps 4 --workers 2")


def test_noise_of_a_streams_own_is_not_taken_for_other_samples(out, seen):
    train(TASK, out, "--task.stream Augmented --steps 12 --workers 2")
    assert written_down(seen, "trained") == list(range(COUNT))


@pytest.mark.parametrize(("processes", "workers"), [(1, 2), (2, 0), (2, 2)])
def test_stream_that_splits_itself_gives_each_sample_once(out, seen, processes, workers):
    Job(TASK, out, f"--task.splits-itself --steps 12 --workers {workers}", processes).succeed()
    assert written_down(seen, "trained") == list(range(COUNT))
    assert written_down(seen, "scored") == list(range(11))
    assert results(out)["val/number"] == 5


def test_stream_that_splits_itself_resumes_only_as_it_was_split(out, other):
    flags = "--task.splits-itself --steps 30 --workers 2"
    train(TASK, out, flags, stop_at=17)
    with pytest.raises(UserError, match="split differently"):
        train(TASK, out, f"{flags} --workers 1")
    assert_same_run(train(TASK, out, flags), train(TASK, other, flags))


@pytest.mark.parametrize("workers", [0, 2])
def test_stream_with_a_state_resumes_without_reading_the_pass_again(out, other, seen, workers):
    flags = f"--task.stream Placed --steps 11 --workers {workers}"
    train(TASK, out, flags, stop_at=9)
    for path in seen.iterdir():
        path.unlink()
    train(TASK, out, flags)
    # A launch with two workers first has two readers compare the stream's beginning.
    assert written_down(seen, "read").count(19) == (2 if workers else 0)
    assert_same_run(out, train(TASK, other, flags))


@pytest.mark.parametrize("stop", [1, 7, 12, 15])
@pytest.mark.parametrize("stream", ["Placed", "Buffered"])
def test_state_is_used_only_where_it_gives_the_same_samples(out, other, stream, stop):
    flags = f"--task.stream {stream} --steps 26"
    train(TASK, out, flags, stop_at=stop)
    assert_close(train(TASK, out, flags), train(TASK, other, flags), tolerance=0)


@pytest.mark.parametrize(("stream", "message"), [("Unsplit", "the same samples"), ("OneShard", "1 of the 2 readers")])
def test_stream_that_only_claims_to_split_itself_is_refused(out, stream, message):
    with pytest.raises(UserError, match=message):
        train(TASK, out, f"--task.stream {stream} --task.splits-itself --steps 4 --workers 2")


@pytest.mark.parametrize(("stream", "is_reproduced"), [("OwnShuffle", False), ("Buffered", True), ("Unsplit", True)])
def test_resume_says_if_the_stream_gives_other_samples_when_it_is_read_again(out, stream, is_reproduced):
    flags = f"--task.stream {stream} --steps 20"
    train(TASK, out, flags, stop_at=17)
    assert ("does not reproduce" not in Job(TASK, out, flags).succeed().output) == is_reproduced


def test_state_that_no_checkpoint_can_hold_is_passed_over(out, other, monkeypatch):
    monkeypatch.setattr(Placed, "state_dict", lambda _: {"file": sys.stdin})
    fit(Numbers("Placed"), out, steps=8, stop_at=5)
    assert_close(fit(Numbers("Placed"), out, steps=8), fit(Numbers("Placed"), other, steps=8), tolerance=0)


def test_resume_says_if_the_stream_has_become_shorter(out, monkeypatch, capsys):
    fit(Numbers("Unsplit"), out, steps=10, stop_at=8)
    monkeypatch.setattr(Unsplit, "numbers", lambda _: range(20))
    fit(Numbers("Unsplit"), out, steps=10)
    assert "read again, the stream gives other samples" in capsys.readouterr().err


def test_reader_that_fails_for_lack_of_a_shard_is_quoted(out, monkeypatch):
    def numbers(stream):
        if get_worker_info().id:
            raise ValueError("fewer shards than workers")
        return range(stream.count)

    monkeypatch.setattr(OneShard, "numbers", numbers)
    with pytest.raises(UserError, match=r"1 of the 2 readers .* get no sample .*fewer shards than workers"):
        fit(Numbers("OneShard", splits_itself=True), out, steps=4, workers=2)


def test_stream_with_its_own_shuffle_gives_each_sample_once_if_the_run_shards_it(out, seen, monkeypatch):
    def shard(stream, num_shards, index):
        return list(map(sample, range(index, stream.count, num_shards)))

    monkeypatch.setattr(OwnShuffle, "shard", shard, raising=False)
    fit(Numbers("OwnShuffle"), out, steps=12, workers=2)
    assert written_down(seen, "trained") == list(range(COUNT))


def test_resume_with_other_micro_batches_goes_on_at_the_same_sample(out, seen):
    fit(Numbers("Placed"), out, steps=12, stop_at=5)
    fit(Numbers("Placed"), out, steps=12, micro_batch_size=2)
    assert written_down(seen, "trained") == list(range(COUNT))
