"""Fine-tune a language model on a stream of good answers, go on with DPO, and answer new prompts."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import accel_train

IGNORED = -100


@dataclass
class Preferences(accel_train.Task):
    pairs: Path = Path("pairs.jsonl")
    """A line of JSON for each sample, with the texts `prompt`, `chosen` and `rejected`."""
    prompts: Path = Path("prompts.txt")
    """A prompt on each line, to be answered after training."""
    pretrained: str = "distilbert/distilgpt2"
    prefers: bool = False
    """Train with DPO, in place of the likelihood of the chosen answers."""
    beta: float = 0.1
    """How strongly DPO holds the model to its reference."""
    answer_tokens: int = 24

    def default_settings(self):
        dpo = {"steps": 40, "optim": {"lr": 2e-5}, "task": {"prefers": True}}
        return {"batch_size": 8, "phases": {"sft": {"steps": 40, "optim": {"lr": 1e-4}}, "dpo": dpo}}

    def build_data(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.pretrained, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        pairs = load_dataset("json", data_files=str(self.pairs), split="train", streaming=True)
        prompts = [{"prompt": line} for line in self.prompts.read_text(encoding="utf-8").splitlines()]
        return accel_train.Data(train=pairs.skip(16), val=pairs.take(16), predict=prompts)

    def collate_samples(self, samples):
        prompts = [sample["prompt"] for sample in samples]
        if "chosen" not in samples[0]:
            return self.tokenizer(prompts, padding=True, return_tensors="pt")
        return {side: self.padded(prompts, [sample[side] for sample in samples]) for side in ("chosen", "rejected")}

    def padded(self, prompts, answers):
        """The padding is on the right, where a causal model needs no mask."""
        end, tokens, labels = [self.tokenizer.eos_token_id], [], []
        for prompt, answer in zip(self.tokenizer(prompts).input_ids, self.tokenizer(answers).input_ids, strict=True):
            tokens.append(torch.tensor(prompt + answer + end))
            labels.append(torch.tensor([IGNORED] * len(prompt) + answer + end))
        pad = torch.nn.utils.rnn.pad_sequence
        return {"tokens": pad(tokens, batch_first=True), "labels": pad(labels, True, IGNORED)[:, 1:]}

    def build_model(self):
        self.policy = AutoModelForCausalLM.from_pretrained(self.pretrained)
        for module in self.policy.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0  # or the model would differ from its reference by chance
        return self.policy

    def build_helpers(self):
        # In every launch, the policy here has the weights that its phase began with.
        return {"reference": copy.deepcopy(self.policy)} if self.prefers else {}

    def counts(self, batch):
        return {} if self.prefers else {"sft": (batch["chosen"]["labels"] != IGNORED).sum()}

    def losses(self, model, batch, progress):
        if not self.prefers:
            return {"sft": -log_likelihoods(model, batch["chosen"]).sum() / self.counts(batch)["sft"]}
        reference = self.helper_models["reference"]
        gains = {side: log_likelihoods(model, own) - log_likelihoods(reference, own) for side, own in batch.items()}
        return {"dpo": -F.logsigmoid(self.beta * (gains["chosen"] - gains["rejected"])).mean()}

    def predict_outputs(self, model, batch):
        end = self.tokenizer.eos_token_id
        tokens = model.generate(**batch, max_new_tokens=self.answer_tokens, do_sample=False, pad_token_id=end)
        answers = tokens[:, batch["input_ids"].shape[1] :]
        return {"answer": self.tokenizer.batch_decode(answers, skip_special_tokens=True)}


def log_likelihoods(model, answers):
    logits = model(input_ids=answers["tokens"]).logits[:, :-1]
    return -F.cross_entropy(logits.float().transpose(1, 2), answers["labels"], reduction="none").sum(1)
