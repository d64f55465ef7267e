"""All that the recipe asks of transformers."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accel_train import UserError
from accel_train.recipes.hub import from_pretrained

_load = partial(from_pretrained, flag="--task.pretrained", wanted="a causal model")


@cache
def tokenizer(name: str) -> Any:
    return _load("AutoTokenizer", name)


def encoder(name: str) -> Callable[[str], Tensor]:
    return lambda text: torch.tensor(tokenizer(name)(text, add_special_tokens=False, verbose=False)["input_ids"])


def load_model(name: str, context: int) -> nn.Module:
    model = _load("AutoModelForCausalLM", name, dtype=torch.float32)  # --precision decides how it computes
    if context > (limit := getattr(model.config, "max_position_embeddings", context)):
        raise UserError(f"{name} takes {limit} tokens at most. Give --task.context {limit} or less.")
    return model


def continue_text(name: str, model: Any, prompt: Tensor, context: int) -> str:
    length = min(64, context + 1 - prompt.shape[1])
    options = {"do_sample": True, "max_new_tokens": length, "pad_token_id": tokenizer(name).eos_token_id}
    return tokenizer(name).decode(model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0])


def save(name: str, model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
    tokenizer(name).save_pretrained(folder)
