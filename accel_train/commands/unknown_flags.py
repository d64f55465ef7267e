"""Answer a word that the command line has no place for, with the flag that was probably meant."""

from collections.abc import Mapping
from typing import Any

from accel_train.base.errors import UserError, no_match

_ANSWERS = {
    "learning-rate base-lr": "--optim.lr",
    "gradient-accumulation-steps accumulate-grad-batches grad-accum accum-steps": (
        "--micro-batch-size, or --micro-batches: --batch-size is the whole batch of a step, and accumulation follows"
    ),
    "per-device-train-batch-size train-batch-size per-gpu-batch-size": (
        "--micro-batch-size, and as --batch-size that times the accumulation steps times the processes"
    ),
    "per-device-eval-batch-size eval-batch-size": "--eval.batch-size",
    "max-steps max-iters max-train-steps num-steps iterations iters": "--steps",
    "max-epochs num-epochs num-train-epochs": "--epochs",
    "max-time": "--minutes",
    "output-dir default-root-dir logdir log-dir save-dir output": "--out",
    "max-grad-norm gradient-clip-val grad-clip clip-grad": "--optim.clip",
    "warmup-steps warmup-ratio lr-warmup-steps": "--optim.warmup, in steps or as a share of the run",
    "lr-scheduler-type lr-scheduler scheduler": "--optim.schedule",
    "optimizer optim": "--optim.name",
    "adam-beta1 adam-beta2 adam-epsilon momentum": "--optim.options, like: betas [0.9,0.95] eps 1e-6",
    "fp16 bf16 mixed-precision amp": "--precision bf16, or fp16",
    "num-workers dataloader-num-workers": "--workers",
    "logging-steps log-every-n-steps log-interval": "--log.every",
    "eval-steps val-check-interval eval-interval eval-strategy evaluation-strategy": "--eval.every",
    "check-val-every-n-epoch": "--eval.every-epochs",
    "save-steps checkpointing-steps save-interval save-strategy": "--checkpoint.every",
    "save-total-limit save-top-k": "--checkpoint.keep",
    "resume-from-checkpoint ckpt-path": "the same command again, which resumes; or --resume CHECKPOINT",
    "metric-for-best-model load-best-model-at-end monitor": "--eval.best",
    "early-stopping-patience": "--eval.patience",
    "gradient-checkpointing": "--recompute 'blocks.*'",
    "torch-compile": "--compile",
    "report-to logger": "--track.to",
    "fast-dev-run": "--dry-run",
    "do-eval": "--eval-only",
    "use-ema": "--ema-decay",
    "auto-find-batch-size": "--micro-batch-size auto",
    "fsdp": "--distributed.shard",
    "devices gpus num-processes num-nodes strategy": "the launcher's: accelerate launch --num_processes N train.py",
}
OF_OTHER_TRAINERS = {f"--{name}": answer for names, answer in _ANSWERS.items() for name in names.split()}
"""Those of the Hugging Face Trainer, Lightning and the usual scripts."""


def positive_form(flag: str) -> str:
    """`--eval.no-at-start` as `--eval.at-start`."""
    group, dot, name = flag[2:].rpartition(".")
    return f"--{group}{dot}{name.removeprefix('no-')}"


def explain_unknown(word: str, given: Mapping[str, list[str]], types: Mapping[str, Any]) -> UserError:
    """`word` is one that tyro has left over."""
    if (flag := word.partition("=")[0]) not in given:
        flag = next((flag for flag, values in given.items() if word in values), flag)
    if types.get(flag, types.get(positive_form(flag))) is bool:
        group, dot, name = positive_form(flag)[2:].rpartition(".")
        return UserError(f"{flag} takes no value. Write --{group}{dot}{name} or --{group}{dot}no-{name}.")
    if flag in types:
        return UserError(f"{flag} got a value too many: {' '.join(given[flag])}. See --help.")
    same_ending = [known for known in types if known.endswith(f".{flag[2:]}")]
    if not same_ending and (answer := OF_OTHER_TRAINERS.get(flag.replace("--trainer.", "--"))):
        return UserError(f"There is no flag {flag}. Use {answer}.")
    return UserError(f"{no_match('The flag', flag, same_ending or types, list_known=False)} See --help.")
