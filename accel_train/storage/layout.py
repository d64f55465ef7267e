"""The names in a run folder. Stored runs have them, so none ever changes."""

RECORD = "run.json"
LOCK = ".lock"
CONFIG = "config.yaml"
HISTORY = "metrics.jsonl"
MODEL = "model.safetensors"
BEST_MODEL = "best.safetensors"
RESULTS = "results.json"
RESULTS_TABLE = "results.csv"
REPORT = "report.html"

CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
LOGS = "logs"
MEDIA = "media"
PHASES = "phases"
"""A run folder for each phase. Curves, logs and pictures go to the folder above, since all phases share them."""
EVALUATION = "eval"
"""What --eval-only writes about this run."""
SET_ASIDE = "set-aside"

SUMMARIES = (RESULTS, RESULTS_TABLE, REPORT)
"""They describe a finished run, and go when it is reopened."""
OUTCOME = (*SUMMARIES, MODEL, BEST_MODEL, HISTORY)
"""Set aside when the run goes back to an earlier checkpoint."""
OWN_NAMES = (*OUTCOME, CONFIG, TENSORBOARD, LOGS, MEDIA, PHASES, CHECKPOINTS, RECORD)
"""All that a run may overwrite."""
