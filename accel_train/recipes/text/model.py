"""A small GPT over characters, with rotary positions and one table for its input and its output."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_WIDTH = 32


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)
        nn.init.zeros_(self.mix.weight), nn.init.zeros_(self.down.weight)  # each block starts as the identity

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # (B, T, width)
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        q, k = ((part * cos + part.roll(HEAD_WIDTH // 2, -1) * sin).to(v.dtype) for part in (q, k))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)))))


class GPT(nn.Module):
    """Takes Unicode code points. Token 0 stands for every character outside the alphabet."""

    alphabet: Tensor

    def __init__(self, alphabet: str, context: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.context = context
        self.register_buffer("alphabet", torch.tensor([-1, *map(ord, alphabet)]))
        self.embedding = nn.Embedding(len(self.alphabet), width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, len(self.alphabet), bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.03)
        self.register_load_state_dict_pre_hook(_keep_own_alphabet)

    def token_of(self, code_points: Tensor) -> Tensor:
        tokens = torch.searchsorted(self.alphabet, code_points.contiguous()).clamp(max=len(self.alphabet) - 1)
        return tokens * (self.alphabet[tokens] == code_points)

    def forward(self, code_points: Tensor) -> Tensor:  # (B, T) -> (B, T, tokens)
        frequencies = 1000 ** -torch.linspace(0, 1, HEAD_WIDTH // 2, device=code_points.device)
        angles = torch.arange(code_points.shape[1], device=code_points.device)[:, None] * frequencies
        cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)
        x = self.embedding(self.token_of(code_points)) * self.embedding.embedding_dim**0.5
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x))


def _keep_own_alphabet(model: GPT, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Another text's alphabet may have just as many characters, and would then be loaded."""
    if f"{prefix}alphabet" in state:
        state[f"{prefix}alphabet"] = model.alphabet


@torch.no_grad()
def continue_text(model: GPT, prompt: str, characters: int, temperature: float = 0.8) -> str:
    for _ in range(characters):
        window = torch.tensor([[*map(ord, prompt[-model.context :])]], device=model.alphabet.device)
        chances = (model(window)[0, -1, 1:].float().cpu() / temperature).softmax(0)
        prompt += chr(int(model.alphabet[1 + int(torch.multinomial(chances, 1))]))
    return prompt
