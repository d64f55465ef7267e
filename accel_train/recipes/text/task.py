"""The `text` recipe, and the one to read first: a language model on any text file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from accel_train import Data, Media, Progress, Task, Text, UserError
from accel_train.recipes.text import pretrained
from accel_train.recipes.text.data import (
    PADDING,
    Windows,
    built_in_text,
    code_points,
    pad_windows,
    read_corpus,
    unigram_loss,
)
from accel_train.recipes.text.model import GPT, continue_text


@dataclass
class LanguageModel(Task):
    """A small GPT over characters, or a Hugging Face model to fine-tune. The last tenth of the file validates."""

    data: Path | None = None
    """A text file, up to 256 MiB. None: built-in sums, spelt out."""
    pretrained: str | None = None
    """Fine-tune this Hugging Face causal model, by name or folder, like distilbert/distilgpt2."""
    context: int = 128
    """Tokens per sample."""
    width: int = 128
    """Channels of the small GPT: a multiple of 32."""
    layers: int = 4
    """Blocks of the small GPT."""
    dropout: float = 0.0
    """Dropout of the small GPT."""

    def __post_init__(self) -> None:
        if self.width < 32 or self.width % 32 or min(self.context, self.layers) < 1 or not 0 <= self.dropout < 1:
            raise UserError("--task.width must be a multiple of 32, context and layers 1 or more, and dropout below 1.")

    def default_settings(self) -> dict[str, Any]:
        schedule = {"clip": 1.0, "schedule": "wsd", "decay_share": 0.6, "warmup": 20}
        if self.pretrained:
            return {
                "steps": 200,
                "batch_size": 4,
                "optim": {"lr": 1e-4, **schedule},
                "eval": {"every": 50, "samples": 64},
            }
        return {"steps": 1500, "batch_size": 16, "optim": {"name": "muon", "lr": 6e-3, "weight_decay": 0.1, **schedule}}

    def build_data(self) -> Data:
        text = read_corpus(self.data) if self.data else built_in_text()
        encode = pretrained.encoder(self.pretrained) if self.pretrained else code_points
        train, val = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]
        # Weights that know every character of this text keep their alphabet.
        stored = self.data_info.get("alphabet", "")
        alphabet = stored if set(text) <= set(stored) else "".join(sorted(set(text)))
        training = Windows(encode(train), len(train), self.context, stride=1)
        validation = Windows(encode(val), len(val), self.context, stride=self.context)  # each token is predicted once
        self.unigram_loss = unigram_loss(training.tokens, validation.tokens) * validation.tokens_per_character
        return Data(training, validation, info={} if self.pretrained else {"alphabet": alphabet})

    def collate_samples(self, samples: list[Any]) -> dict[str, Tensor]:
        return pad_windows(samples)

    def build_model(self) -> nn.Module:
        if self.pretrained:
            return pretrained.load_model(self.pretrained, self.context)
        return GPT(self.data_info["alphabet"], self.context, self.width, self.layers, self.dropout)

    def counts(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": (batch["targets"] != PADDING).sum()}

    def losses(self, model: Any, batch: dict[str, Tensor], progress: Progress) -> dict[str, Tensor]:
        inputs, targets = batch["inputs"], batch["targets"]
        if self.pretrained:  # padding is on the right, where a causal model never looks
            logits = model(input_ids=inputs, use_cache=False).logits
        else:
            logits, targets = model(inputs), model.token_of(targets).where(targets != PADDING, PADDING)
        nats_per_token = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING)
        return {"loss": nats_per_token * batch["tokens_per_character"]}

    def model_metrics(self, model: Any) -> dict[str, float]:
        return {"loss_baseline": self.unigram_loss} if hasattr(self, "unigram_loss") else {}  # by a subclass's data

    def visualize(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Media]:
        prompt = batch["inputs"][:1, :16]
        if self.pretrained:
            return {"sample": Text(pretrained.continue_text(self.pretrained, model, prompt, self.context))}
        return {"sample": Text(continue_text(model, "".join(map(chr, prompt[0].tolist())), 300))}

    def export_files(self, model: Any, folder: Path) -> None:
        if self.pretrained:
            pretrained.save(self.pretrained, model, folder / "pretrained")
