"""The example that goes from streamed fine-tuning to DPO, and then predicts text."""

import copy
import itertools
import json
import random
import runpy

import pytest
import torch
from conftest import WORDS
from launching import ROOT, Job, assert_close, weights

import accel_train

EXAMPLE = ROOT / "docs/examples/preferences.py"
STEPS, RATES, PROMPTS = 10, {"sft": 1e-2, "dpo": 1e-3}, ["the film is", "my phone", "this book was really"]


def made_up_pairs():
    chance, words = random.Random(0), WORDS.split()
    for _ in range(16 + 28):
        prompt = " ".join(chance.choices(words[:15], k=chance.randint(1, 4)))
        yield {"prompt": prompt, "chosen": chance.choice(["good", "really great"]), "rejected": "was bad dull"}


def plain_loop(folder, pairs):
    """One sample at a time, so that it needs no padding."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)

    def log_probabilities(network, pair, side):
        prompt, answer = tokenizer(pair["prompt"]).input_ids, tokenizer(pair[side] + " </s>").input_ids
        logits = network(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(1)[range(len(answer)), answer]

    def gain(pair, side):
        return log_probabilities(model, pair, side).sum() - log_probabilities(reference, pair, side).sum()

    for phase, rate in RATES.items():
        reference, stream = copy.deepcopy(model).requires_grad_(False), itertools.cycle(pairs[16:])
        optimizer = torch.optim.AdamW(model.parameters(), rate, eps=1e-4, weight_decay=0)
        for _ in range(STEPS):
            batch = list(itertools.islice(stream, 8))
            if phase == "sft":
                loss = -torch.cat([log_probabilities(model, pair, "chosen") for pair in batch]).mean()
            else:
                margins = torch.stack([gain(pair, "chosen") - gain(pair, "rejected") for pair in batch])
                loss = -(0.1 * margins).sigmoid().log().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    answers = []
    for prompt in map(tokenizer.encode, PROMPTS):
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
        answers.append(tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True))
    return model, answers


@pytest.mark.parametrize("processes", [1, 2])
def test_run_that_is_killed_in_each_phase_ends_as_the_plain_loop_and_answers_alike(hub, tmp_path, out, processes):
    pairs = list(made_up_pairs())
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    flags = (
        f"--task.pretrained {hub}/causal --task.pairs {tmp_path}/pairs.jsonl --task.prompts {tmp_path}/prompts.txt "
        f"--phases sft steps={STEPS},optim.lr={RATES['sft']} "
        f"dpo steps={STEPS},optim.lr={RATES['dpo']},task.prefers=true "
        "--optim.options eps 1e-4 --micro-batches 2 --checkpoint.every 4"  # a larger eps amplifies rounding less
    )
    environment = {"HF_HOME": tmp_path / "cache", "HF_HUB_OFFLINE": 1}

    def launch(flags, kill_after=0):
        script = ROOT / "tests/train_until_step.py"
        return Job(str(EXAMPLE), out, flags, processes, script=script, env=environment | {"KILL_AFTER": kill_after})

    launch(flags, kill_after=7).fail()
    assert not (out / "phases/dpo").exists()
    assert "The resume reproduced" in launch(flags, kill_after=STEPS + 7).fail().output
    assert (out / "phases/sft/results.json").exists()
    assert not (out / "results.json").exists()
    assert "The resume reproduced" in launch(flags).succeed().output

    model, answers = plain_loop(hub / "causal", pairs)
    assert_close(weights(out), {name: model.state_dict()[name] for name in weights(out)}, tolerance=1e-4)
    assert any(answers)
    launch("--eval-only").succeed()
    rows = (out / "eval/predictions/values.jsonl").read_text().splitlines()
    assert [json.loads(row)["answer"] for row in rows] == answers
    assert accel_train.predict(out, runpy.run_path(EXAMPLE)["Preferences"])["answer"] == answers
