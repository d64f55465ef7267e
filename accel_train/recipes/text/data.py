"""A text file as windows of tokens."""

import random
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from accel_train import UserError
from accel_train.recipes.text_files import read_text

PADDING = -100
MIN_CHARACTERS = 100


def read_corpus(path: Path) -> str:
    text = read_text(path.expanduser(), 256, "a text file", errors="strict")
    if "\0" in text or len(text) < MIN_CHARACTERS:
        raise UserError(f"--task.data {path} is not text, or has under {MIN_CHARACTERS} characters. Give a UTF-8 file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def built_in_text() -> str:
    units = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
    chance = random.Random(0)

    def spelt(number: int) -> str:
        return "-".join(units[int(digit)] for digit in str(number))

    pairs = [(chance.randrange(100), chance.randrange(100)) for _ in range(8000)]
    return "".join(f"{spelt(a)} plus {spelt(b)} is {spelt(a + b)}.\n" for a, b in pairs)


def code_points(text: str) -> Tensor:
    return torch.from_numpy(np.frombuffer(text.encode("utf-32-le"), dtype=np.int32).copy())


def unigram_loss(train: Tensor, val: Tensor) -> float:
    """Nats per token of the guess that reads nothing: each token's share in `train`, counted from one half."""
    counts = train.bincount(minlength=int(val.max()) + 1).double()
    counts[(counts > 0) | (val.bincount(minlength=len(counts)) > 0)] += 0.5
    return float(-(counts / counts.sum()).log()[val[1:]].mean())


class Windows:
    """Each sample has up to `context` + 1 tokens, since its targets are its inputs moved on by one."""

    def __init__(self, tokens: Tensor, characters: int, context: int, stride: int) -> None:
        self.tokens, self.context, self.stride = tokens, context, stride
        self.tokens_per_character = len(tokens) / characters

    def __len__(self) -> int:
        return 1 + max(0, -((self.context + 1 - len(self.tokens)) // self.stride))

    def __getitem__(self, index: int) -> tuple[Tensor, float]:
        start = index * self.stride
        return self.tokens[start : start + self.context + 1].long(), self.tokens_per_character


def pad_windows(samples: list[tuple[Tensor, float]]) -> dict[str, Tensor]:
    return {
        "inputs": pad_sequence([tokens[:-1] for tokens, _ in samples], batch_first=True),
        "targets": pad_sequence([tokens[1:] for tokens, _ in samples], batch_first=True, padding_value=PADDING),
        "tokens_per_character": torch.tensor(samples[0][1]),
    }
