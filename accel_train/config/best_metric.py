"""The metric that --eval.best names: its value, and which way is better."""

import re
from collections.abc import Mapping
from typing import Literal

from accel_train.base.errors import no_match
from accel_train.base.hazards import Hazard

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


def key_of_best(best: str, metrics: Mapping[str, float]) -> str:
    """The name in the log of the metric that --eval.best gives with or without `val/`."""
    for key in (best, f"val/{best}"):
        if key in metrics:
            return key
    raise no_match("--eval.best", best, metrics)


def direction_by_name(name: str) -> Direction | None:
    """For the usual spellings, like meanIoU, mAP50-95 or exact_match. None for a name that is not known."""
    *groups, name = name.split("/")
    if any(re.fullmatch("loss(es)?|err(or)?s?", group, re.I) for group in groups):
        return "min"
    words = re.findall(r"[a-z]+", name.lower()) + re.findall(r"(?<![a-z])[a-z]\d+", name.lower())
    words += [word.lower() for word in re.findall(r"[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z])", name)]  # of camelCase
    for direction, pattern in WORDS:
        if any(re.fullmatch(pattern, word) for word in words):
            return direction
    return None


def unknown_direction(name: str) -> Hazard:
    text = f"The name {name} does not tell whether higher is better, so the lowest counts as best."
    return Hazard("best model", text, "Say which with --eval.direction max or --eval.direction min.")
