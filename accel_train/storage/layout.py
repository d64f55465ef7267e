"""The names in a run folder. Stored runs have them, so none ever changes."""

import re

RECORD = "run.json"
LOCK = ".lock"
WRITTEN = ".written"
"""The list of the files that the run has written."""
HASHES = ".hidden-fields.json"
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
SAMPLES, OUTPUTS, PREDICTIONS = "samples", "outputs", "predictions"
"""Of an evaluation."""
SET_ASIDE = "set-aside"

EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d+\.(\d+)\.accel-train")
MEDIA_FILE = re.compile(r"step-(\d{8,})\.(png|gif|ply|txt)")
FILES_IN = {
    TENSORBOARD: EVENT_FILE,
    MEDIA: MEDIA_FILE,
    LOGS: re.compile(r"model(-.+)?\.txt|trace-.+\.json"),
    SAMPLES: re.compile(r"(val|test)(-.+)?\.csv"),
    OUTPUTS: re.compile(r"\d{6,}\.safetensors"),
}
"""How the run names the files in its folders."""

SUMMARIES = (RESULTS, RESULTS_TABLE, REPORT)
"""They describe a finished run, and go when it is reopened."""
OUTCOME = (*SUMMARIES, MODEL, BEST_MODEL, HISTORY)
"""Set aside when the run goes back to an earlier checkpoint."""
OWN_NAMES = (*OUTCOME, CONFIG, TENSORBOARD, LOGS, MEDIA, PHASES, CHECKPOINTS, HASHES, WRITTEN, RECORD)
"""All that a run may overwrite."""
