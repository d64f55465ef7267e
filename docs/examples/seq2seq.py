"""A transformers seq2seq model with the library's collator. `counts` makes the loss a mean over all target tokens."""

import itertools
from dataclasses import dataclass

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

import accel_train

WORDS = ("the", "film", "book", "food")


@dataclass
class Reverse(accel_train.Task):
    pretrained: str = "google-t5/t5-small"

    def default_settings(self):
        return {"steps": 100, "batch_size": 8, "optim": {"lr": 1e-3}}

    def build_data(self):
        tokenizer = AutoTokenizer.from_pretrained(self.pretrained)
        self.collator = DataCollatorForSeq2Seq(tokenizer)
        phrases = [words for length in (2, 3, 4) for words in itertools.permutations(WORDS, length)]
        pairs = [tokenizer(" ".join(words), text_target=" ".join(reversed(words))) for words in phrases]
        return accel_train.Data(train=[pair for n, pair in enumerate(pairs) if n % 5], val=pairs[::5])

    def collate_samples(self, samples):
        return self.collator(samples)

    def build_model(self):
        return AutoModelForSeq2SeqLM.from_pretrained(self.pretrained)

    def counts(self, batch):
        return {"loss": (batch.labels != -100).sum()}

    def losses(self, model, batch, progress):
        return {"loss": model(**batch).loss}
