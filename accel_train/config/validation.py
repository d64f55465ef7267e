"""Refuse values and combinations that cannot work, before any data is read."""

import math
import re
from functools import reduce

from accel_train.base.errors import UserError
from accel_train.config.conversion import flag_name
from accel_train.config.schema import Config, Schedule

POSITIVE = (
    *("steps", "epochs", "minutes", "batch_size", "micro_batch_size", "optim.clip", "optim.max_skips"),
    *("data.subset", "data.redraw_every", "log.every", "log.gradients_every"),
    *("eval.every", "eval.every_epochs", "eval.batch_size", "eval.samples", "eval.test_every", "eval.patience"),
    *("checkpoint.every", "checkpoint.every_epochs", "checkpoint.every_minutes"),
    *("checkpoint.keep", "checkpoint.keep_every", "media.val_every", "media.train_every", "media.fps"),
    *("distributed.bucket_mb", "distributed.timeout_minutes"),
)
NOT_NEGATIVE = ("seed", "workers", "optim.lr", "optim.weight_decay", "eval.min_improvement", "media.samples")


def validate(config: Config) -> None:
    for path in POSITIVE + NOT_NEGATIVE:
        value = reduce(getattr, path.split("."), config)
        assert value is None or isinstance(value, int | float), f"{path} must be a number"
        if value is not None and (not math.isfinite(value) or value < 0 or (value == 0 and path in POSITIVE)):
            wanted = "above 0" if path in POSITIVE else "0 or more"
            can_be_off = "every" in path and path not in ("log.every", "data.redraw_every")
            off = " Use None to turn it off." if can_be_off else ""
            raise UserError(f"{flag_name(path)} must be {wanted}, not {value}.{off}")
    _validate_schedule("--optim.schedule", config.optim.lr_schedule)
    for flag, schedules in (("--optim.schedules", config.optim.schedules), ("--loss-schedules", config.loss_schedules)):
        for name, schedule in schedules.items():
            _validate_schedule(f"{flag} {name}", schedule)

    lengths = [f"--{name}" for name in ("steps", "epochs", "minutes") if getattr(config, name) is not None]
    problems = {
        f"{' and '.join(lengths)} each set the length: give only one.": len(lengths) > 1,
        f"--seed must be below 2^32, not {config.seed}.": config.seed >= 2**32,
        f"--ema-decay must lie between 0 and 1, like 0.999, not {config.ema_decay}.": (
            config.ema_decay is not None and not 0 <= config.ema_decay < 1
        ),
        "--loss-weights must be finite numbers.": not all(map(math.isfinite, config.loss_weights.values())),
        "--data.weights must be 0 or more.": not all(0 <= w < math.inf for w in config.data.weights.values()),
        "--optim.clip-modules must be above 0.": not all(v > 0 for v in config.optim.clip_modules.values()),
        "--eval.patience needs a metric to watch: add --eval.best, like --eval.best val/loss.": (
            config.eval.patience is not None and config.eval.best is None
        ),
        "--eval.save-metrics and --eval.save-outputs belong to --eval-only: add it.": (
            (config.eval.save_metrics or config.eval.save_outputs) and not config.eval_only
        ),
        "--log.gradients-at needs --log.gradients-every.": config.log.gradients_at and not config.log.gradients_every,
        "--eval-only cannot go with --fresh, --resume or --dry-run. To evaluate a checkpoint, use --init-from.": (
            config.eval_only and (config.fresh or config.resume or config.dry_run)
        ),
        "--fresh starts over and --resume goes on: give only one.": config.fresh and config.resume,
        "--checkpoint.never leaves nothing to mirror to --checkpoint.remote: give only one.": (
            config.checkpoint.never and config.checkpoint.remote
        ),
        "--checkpoint.remote must not hold credentials. Set them in the environment, like AWS_ACCESS_KEY_ID.": (
            re.search(r"://[^/]*:[^@]*@|\?", config.checkpoint.remote or "")
        ),
        "--out must be a local folder. Mirror it with --checkpoint.remote.": re.match(r"\w\w+:/", str(config.out)),
        "--cuda.allocator cannot set the backend, which torch fixes on import. Set PYTORCH_CUDA_ALLOC_CONF instead.": (
            "backend:" in (config.cuda.allocator or "")
        ),
        "--cuda.cudnn-benchmark picks algorithms by timing, which --deterministic forbids: give only one.": (
            config.cuda.cudnn_benchmark and config.deterministic
        ),
    }
    for message, is_wrong in problems.items():
        if is_wrong:
            raise UserError(message)


def _validate_schedule(flag: str, schedule: Schedule) -> None:
    problems = {
        "the warmup must be 0 or more steps": schedule.warmup < 0,
        "step needs a step-size above 0": schedule.name == "step" and (schedule.step_size or 0) <= 0,
        "milestones needs its milestones": schedule.name == "milestones" and not schedule.milestones,
        "exponential never reaches 0: give a final above 0": schedule.name == "exponential" and schedule.final == 0,
        "final, start and gamma must be 0 or more": min(schedule.final or 0, schedule.start, schedule.gamma) < 0,
        "the decay-share must be above 0 and at most 1": not 0 < schedule.decay_share <= 1,
    }
    for message, is_wrong in problems.items():
        if is_wrong:
            raise UserError(f"{flag}: {message}.")
