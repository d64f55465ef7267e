"""The metric that --eval.best names: its value, and which way is better."""

import re
from collections.abc import Mapping
from typing import Literal

from accel_train.base.errors import no_match
from accel_train.base.hazards import FIRST_RULES, RULES, Hazard, refuse
from accel_train.config.schema import Config

Direction = Literal["min", "max"]

# The first row that has a word of the name decides: `dice_loss` is a loss, and `recall_5cm` a recall.
WORDS: list[tuple[Direction, str]] = [
    ("min", r"\w*loss(es)?|\w*err(or)?s?|n?r?ms?le|n?r?mse|mae|s?mape|l1|l2|nll"),
    (
        "max",
        r"\w*snr|\w*sdr|(ms)?ssim|\w*iou|jaccard|\w*acc|\w*accuracy|\w*auc|auroc|auprc|m?ap|f|fscore|fbeta|dice|r2|"
        r"precision|recall|sensitivity|specificity|\w*bleu|rouge\w*|meteor|cider|chrf|reward|top|pck|success|inliers?",
    ),
    (
        "min",
        r"ce|bce|kld?|\w*entropy|perplexity|ppl|bp[bcd]|[wcet]er|[fk]id|fvd|"
        r"lpips|dists|dssim|chamfer|cd|emd|hausdorff|dist(ance)?|\w*mpj[pr]e|mpvpe|a?epe|[af]de|ate|r[prt]e|rel|"
        r"absrel|deg(rees)?|[cm]m|jitter|brier|ece|regret|cost|fpr|fnr",
    ),
    (
        "max",
        r"correct|m?ar|return|exact|em|match|mcc|matthews|kappa|pearsonr?|spearmanr?|corr(elation)?|n?dcg|mrr|hits?|"
        r"pq|delta|similarity|pesq|stoi",
    ),
]
TURNS_AROUND = r"neg(ative|ated)?|inv(erse|erted)?|minus|non?|not|free|gain|improvement|reduction|drop|gap|diff"
THRESHOLD = r"within|under|below|above|inlier|outlier|[<>]|(?<![a-z\d])\d+(\.\d+)?_?(cm|mm|m|deg|px)\b|\d(cm|mm|deg|px)"


def key_of_best(best: str, metrics: Mapping[str, float]) -> str:
    """The name in the log of the metric that --eval.best gives with or without `val/`."""
    for key in (best, f"val/{best}"):
        if key in metrics:
            return key
    raise no_match("--eval.best", best, metrics)


def direction_by_name(name: str, rules: int = RULES) -> Direction | None:
    """For the usual spellings, like meanIoU, mAP50-95 or exact_match. None for a name that leaves any doubt."""
    *groups, name = name.split("/")
    if any(re.fullmatch("loss(es)?|err(or)?s?", group, re.I) for group in groups):
        return "min"
    words = re.findall(r"[a-z]+", name.lower()) + re.findall(r"(?<![a-z])[a-z]\d+", name.lower())
    words += [word.lower() for word in re.findall(r"[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z])", name)]  # of camelCase
    rows = [row for row, (_, pattern) in enumerate(WORDS) if any(re.fullmatch(pattern, word) for word in words)]
    if rules > FIRST_RULES and rows:
        if any(re.fullmatch(TURNS_AROUND, word) for word in words) or re.search(r"delta(?!\D?\d)", name, re.I):
            return None
        if re.search(THRESHOLD, name, re.I):  # the share of samples that pass it, or of those that fail
            rows = [row for row in rows if row == 1] if 0 not in rows else []
        elif rows[0] > 0 and len({WORDS[row][0] for row in rows}) > 1 and "f" not in words:  # like accuracy_mm
            return None
    return WORDS[rows[0]][0] if rows else None


def choose_direction(config: Config, is_loss_term: bool, rules: int) -> Direction:
    best = config.eval.best or ""
    weight = weight_of_best(config)
    if config.eval.direction != "auto":
        return config.eval.direction
    if is_loss_term and weight:  # a term named dice or ssim is minimised all the same
        return "min" if weight > 0 else "max"
    direction = direction_by_name(best, rules)
    if direction is None:
        refuse(rules, unknown_direction(best))
    return direction or "min"


def weight_of_best(config: Config) -> float:
    """If --eval.best should be a loss term."""
    weights = config.loss_weights.items()
    return next((weight for term, weight in weights if f"/{config.eval.best}".endswith(f"/{term}")), 1.0)


def unknown_direction(name: str) -> Hazard:
    text = f"The name {name} does not tell whether higher is better."
    return Hazard("best model", text, "If it is spelt right, say which: --eval.direction max or --eval.direction min.")
