"""Pretrained models and tokenizers, through transformers. Code that comes with one is never run."""

from typing import Any

from accel_train import UserError, import_extra


def from_pretrained(kind: str, name: str, flag: str, wanted: str, **options: Any) -> Any:
    """`kind` is a class of transformers. `wanted` says what `flag` takes, for the error."""
    transformers = import_extra("transformers", "transformers", flag)
    transformers.utils.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0][:300]
        raise UserError(f"Cannot load {flag} {name}: {cause}\nGive the name or folder of {wanted}.") from None
