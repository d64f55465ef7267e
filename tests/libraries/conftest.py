"""Tiny pretrained models, saved as the hub's are, so that no test downloads anything."""

import random

import pytest
import torch

WORDS = (
    "the film this book food here our room that song view my phone last act is good was really great lovely bad dull "
    "awful"
)


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("hub")
    vocabulary = {word: number for number, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS.split()])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        pad_token="<pad>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    )
    size = {"vocab_size": len(vocabulary), "pad_token_id": 0}
    torch.manual_seed(1)
    models = {
        "encoder": transformers.DistilBertForMaskedLM(
            transformers.DistilBertConfig(dim=16, hidden_dim=32, n_layers=2, n_heads=2, initializer_range=0.2, **size)
        ),
        "seq2seq": transformers.T5ForConditionalGeneration(
            transformers.T5Config(
                d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0, **size
            )
        ),
        "causal": transformers.GPT2LMHeadModel(
            transformers.GPT2Config(
                n_embd=16, n_layer=2, n_head=2, initializer_range=0.2, bos_token_id=1, eos_token_id=1, **size
            )
        ),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    (folder / "text.txt").write_text(
        " ".join(random.Random(0).choices(words := WORDS.split(), range(len(words)), k=800))
    )
    return folder
