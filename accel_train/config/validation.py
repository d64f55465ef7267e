"""Refuse values and combinations that cannot work, before any data is read."""

import math
import re
from functools import reduce
from typing import Any

from accel_train.base.errors import UserError
from accel_train.config.arithmetic import amount_of
from accel_train.config.conversion import flag_name
from accel_train.config.schema import Config, Schedule
from accel_train.config.traits import LENGTH, NOT_NEGATIVE, POSITIVE, annotations_of, with_trait


def validate(config: Config) -> None:
    _validate_numbers(config)
    schedules = {"--optim.schedule": config.optim.lr_schedule}
    schedules |= {f"--optim.schedules {name}": schedule for name, schedule in config.optim.schedules.items()}
    schedules |= {f"--loss-schedules {name}": schedule for name, schedule in config.loss_schedules.items()}
    for flag, schedule in schedules.items():
        _validate_schedule(flag, schedule)
        if schedule.name == "plateau" and not (config.eval.best or config.phases or config._call.is_trial):
            raise UserError(f"{flag} plateau needs a metric to watch: add --eval.best, like --eval.best val/loss.")

    lengths = [f"--{name}" for name in with_trait(config, LENGTH) if getattr(config, name) is not None]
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
        "--eval.weights both compares the EMA with the raw weights: add --ema-decay, like --ema-decay 0.999.": (
            config.eval.weights == "both" and config.ema_decay is None and not (config.phases or config.eval_only)
        ),
        "--eval.save-metrics and --eval.save-outputs belong to --eval-only: add it.": (
            (config.eval.save_metrics or config.eval.save_outputs) and not config.eval_only
        ),
        "--log.gradients-at needs --log.gradients-every.": config.log.gradients_at and not config.log.gradients_every,
        "--eval-only cannot go with --fresh, --resume or --dry-run. To evaluate a checkpoint, use --init-from.": (
            config.eval_only and (config.fresh or config.resume or config.dry_run)
        ),
        "--micro-batch-size auto finds what --micro-batches fixes: give only one.": (
            config.micro_batch_size == "auto" and config.micro_batches is not None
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


def _validate_numbers(config: Config) -> None:
    for trait in (POSITIVE, NOT_NEGATIVE):
        for path in with_trait(config, trait):
            value: Any = reduce(getattr, path.split("."), config)
            if value not in (None, "auto") and (
                not math.isfinite(value) or value < 0 or (value == 0 and trait is POSITIVE)
            ):
                can_be_off = "every" in path and "None" in str(annotations_of(config)[path])
                off = " Use None to turn it off." if can_be_off else ""
                raise UserError(f"{flag_name(path)} must be {trait.value}, not {value}.{off}")


def _validate_schedule(flag: str, schedule: Schedule) -> None:
    times = [amount_of(time, flag) for time in (schedule.warmup, schedule.delay, *schedule.milestones)]
    problems = {
        "the warmup, delay and milestones must be 0 or more": not all(0 <= time < math.inf for time in times),
        "the patience must be 0 or more": schedule.patience < 0,
        "step needs a step-size above 0": schedule.name == "step" and not amount_of(schedule.step_size or 0, flag) > 0,
        "milestones needs its milestones": schedule.name == "milestones" and not schedule.milestones,
        "exponential never reaches 0: give a final above 0": schedule.name == "exponential" and schedule.final == 0,
        "final, start and gamma must be 0 or more": min(schedule.final or 0, schedule.start, schedule.gamma) < 0,
        "the decay-share must be above 0 and at most 1": not 0 < schedule.decay_share <= 1,
    }
    for message, is_wrong in problems.items():
        if is_wrong:
            raise UserError(f"{flag}: {message}.")
