import math

import pytest
import torch
import torch.nn.functional as F
from launching import Job, assert_close, assert_same_run, board_events, curve, results, train, weights

from accel_train import UserError, load_model
from accel_train.recipes.hub import from_pretrained
from accel_train.recipes.text.data import built_in_text, read_corpus

SMALL = "--task.width 32 --task.layers 1 --task.context 32 --batch-size 8"
TEXT = "Größe: “naïve” café.\n" * 3 + built_in_text()[:3001]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def test_val_loss_is_nats_per_character_of_the_last_tenth(out, file):
    train("text", out, f"{SMALL} --steps 60 --task.data {file}")
    model, codes, nats = load_model(out), torch.tensor([*map(ord, TEXT[len(TEXT) * 9 // 10 :])]), 0
    for start in range(0, len(codes) - 1, 32):
        window = codes[start : start + 33]
        nats += F.cross_entropy(model(window[None, :-1])[0], model.token_of(window[1:]), reduction="sum").item()
    assert results(out)["val/loss"] == pytest.approx(nats / (len(codes) - 1), rel=1e-5)
    assert results(out)["val/loss"] < 0.7 * math.log(len(set(TEXT)))
    assert model.head.weight is model.embedding.weight
    assert "head.weight" not in weights(out)
    assert ("val/sample/text_summary", 60) in board_events(out)


def test_model_never_sees_the_future(out):
    model = load_model(train("text", out, f"{SMALL} --steps 5"))
    first, second = (model(torch.tensor([[*map(ord, text)]]))[0] for text in ("one plus two", "one plus six"))
    assert torch.equal(first[:9], second[:9])
    assert not torch.equal(first[9], second[9])


def test_two_processes_and_a_stop_give_the_same_model(out, other):
    flags = f"{SMALL} --steps 8 --micro-batch-size 4 --task.dropout 0.1"
    Job("text", out, flags, processes=2).succeed()
    train("text", other, flags, stop_at=3)
    assert_close(out, train("text", other, flags))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_file_as_editors_save_it(file, encoding):
    file.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_corpus(file) == TEXT


@pytest.mark.parametrize("content", [b"", b"short", b"\x89PNG\0\0" * 100])
def test_file_that_is_not_enough_text_is_refused(out, file, content):
    file.write_bytes(content)
    with pytest.raises(UserError, match=r"text.txt is not text"):
        train("text", out, f"--task.data {file}")


def test_pretrained_model_fine_tunes_resumes_and_exports_for_plain_transformers(out, other, file, tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator([TEXT], vocab_size=280, special_tokens=["<end>"], show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=pairs._tokenizer, eos_token="<end>").save_pretrained(
        tmp_path / "tiny"
    )
    sizes = {"vocab_size": 280, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(
        tmp_path / "tiny"
    )

    flags = f"--task.data {file} --task.pretrained {tmp_path}/tiny --task.context 32 --steps 30"
    flags += " --optim.lr 0.01 --eval.at-start"
    train("text", other, flags, stop_at=11)
    assert_same_run(train("text", out, flags), train("text", other, flags))
    assert curve(out, "val/loss")[30] < 0.8 * curve(out, "val/loss")[0]

    model = transformers.AutoModelForCausalLM.from_pretrained(out / "pretrained")
    val = TEXT[len(TEXT) * 9 // 10 :]
    tokens = transformers.AutoTokenizer.from_pretrained(out / "pretrained")(val, return_tensors="pt").input_ids
    windows = [tokens[:, start : start + 33] for start in range(0, tokens.shape[1] - 1, 32)]
    assert windows[-1].shape[1] < 33  # so one was padded
    nats = sum(F.cross_entropy(model(w[:, :-1]).logits[0], w[0, 1:], reduction="sum").item() for w in windows)
    assert results(out)["val/loss"] == pytest.approx(
        nats / (tokens.shape[1] - 1) * tokens.shape[1] / len(val), rel=1e-4
    )
    with pytest.raises(UserError, match="32 tokens at most"):
        train("text", tmp_path / "long", f"{flags} --task.context 64")


def test_folder_that_holds_no_pretrained_model_is_refused_with_its_flag(tmp_path):
    pytest.importorskip("transformers")
    with pytest.raises(UserError, match=r"(?s)Cannot load --task.pretrained .*name or folder of a language model"):
        from_pretrained("AutoConfig", str(tmp_path), "--task.pretrained", "a language model")
