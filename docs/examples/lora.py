"""LoRA with peft on a causal language model. The frozen base may be bf16; peft keeps the adapter in float32."""

from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import accel_train


@dataclass
class Lora(accel_train.Task):
    text: Path = Path("README.md")
    """What to learn from: a UTF-8 text file."""
    pretrained: str = "distilbert/distilgpt2"
    base_dtype: str = "bfloat16"
    """Of the frozen weights; float32 is faster on most CPUs."""
    context: int = 64
    """Tokens per sample."""
    rank: int = 8
    dropout: float = 0.05
    """Of the adapter."""

    def default_settings(self):
        optim = {"lr": 1e-3, "schedule": "linear", "clip": 1.0}
        # Checkpoints and model.safetensors then hold the adapter alone, and loading takes the rest from build_model.
        return {"steps": 50, "batch_size": 8, "optim": optim, "export_trainable_only": True}

    def build_data(self):
        tokens = AutoTokenizer.from_pretrained(self.pretrained)(self.text.read_text(encoding="utf-8"), verbose=False)
        rows = torch.tensor(tokens.input_ids).unfold(0, self.context, self.context)
        held_out = max(1, min(64, len(rows) // 10))
        return accel_train.Data(train=rows[:-held_out], val=rows[-held_out:])

    def build_model(self):
        base = AutoModelForCausalLM.from_pretrained(self.pretrained, dtype=getattr(torch, self.base_dtype))
        adapter = LoraConfig(task_type="CAUSAL_LM", r=self.rank, lora_dropout=self.dropout, fan_in_fan_out=True)
        return get_peft_model(base, adapter)

    def losses(self, model, batch, progress):
        # With padding, set its labels to -100 and count the others: (labels[:, 1:] != -100).sum() in `counts`.
        return {"loss": model(input_ids=batch, labels=batch).loss}

    def export_files(self, model, folder):
        model.save_pretrained(folder / "adapter")  # for PeftModel.from_pretrained
