"""The types of what a run stores as JSON: its identity, `run.json`, and a checkpoint's `state.json`."""

from typing import Any, NotRequired, TypedDict

from accel_train.config.privacy import HiddenFields


class Fingerprint(TypedDict):
    """A fingerprint of some data: a checksum of what is exact in it, and sums of what may round."""

    exact: str
    sums: list[list[float]]


class Identity(TypedDict):
    """What a resume is compared with."""

    settings: dict[str, Any]
    """As in `config.yaml`."""
    data: dict[str, int | None]
    """The length of each set."""
    total_steps: int | None
    micro_batch_size: int
    task_file: str | None
    """Its checksum; None for a recipe."""
    micro_batches: NotRequired[int]
    """Per step, with a batch sampler."""
    prints: NotRequired[dict[str, Fingerprint]]
    threads: NotRequired[int]
    """Per process, under --distributed.exact-sum."""
    loop: NotRequired["LoopIdentity"]
    # Runs that began under the first rules lack the rest.
    rules: NotRequired[int]
    code: NotRequired["Code"]
    hidden: NotRequired[HiddenFields]
    """Kept out of `run.json`."""
    start: NotRequired["Start | None"]
    inherited_seed: NotRequired[int]
    """The data seed of --init-from, where it takes the place of --seed."""
    contents: NotRequired[dict[str, Fingerprint]]
    """Of the sets that lie in memory, whole."""
    platform: NotRequired[str]
    """The hardware and libraries that rounding depends on."""


class Code(TypedDict):
    """The task's code."""

    python: str
    """Checksums of two versions cannot be compared."""
    checksums: dict[str, str]


class Start(TypedDict):
    """The weights of --init-from."""

    path: str
    fingerprint: str


class LoopIdentity(TypedDict):
    name: str
    checksum: str | None
    """Of its code, without comments and docstrings."""


class HistoryMark(TypedDict):
    """How far `metrics.jsonl` and each of TensorBoard's files had grown, in bytes."""

    records: int
    events: dict[str, int]


class Notice(TypedDict):
    time: str
    step: int
    text: str


class RunRecord(TypedDict, total=False):
    """`run.json`. A key is there once it has a value."""

    format_version: int
    run_id: str
    parent_id: str
    """Of the run that --resume took a checkpoint from."""
    resumed_from: list[Any]
    """That checkpoint's path, the settings of the command that went back to it, and the checkpoint's checksum."""
    launches: list[dict[str, Any]]
    notices: list[Notice]
    has_had_checkpoint: bool
    micro_batch_size: int
    """What --micro-batch-size auto has found."""
    exports: list[str]
    """The names that the task's `export_files` has written."""
    is_evaluation: bool
    evaluated: str
    """A checksum of the weights, settings, data and code of the evaluation."""
    rules: int
    """Of a phase or a replay that has no checkpoint yet, and belongs to an older run."""
    started_from: str | None
    """As in `WeightsInfo`, whose files hold its last part only."""
    phases: list[str]
    first_phase: str
    forked_from: str
    """The run folder that holds the phases before the first one here."""
    finished: bool
    # The rest is written at the end, for a later launch or phase.
    identity: Identity
    first_step: int
    last_step: int
    stopped_early_at: int | None
    history: HistoryMark | None
    seen_terms: list[str]


class Manifest(TypedDict):
    """A checkpoint's `state.json`, in the newest format."""

    format_version: NotRequired[int]
    files: NotRequired[list[str]]
    """Those two are added as it is written."""
    id: NotRequired[str]
    """Ties its note to it."""
    run_id: str
    phase: str | None
    state: dict[str, Any]
    """The fields of `RunState`."""
    identity: Identity
    weights: dict[str, Any]
    """The fields of `WeightsInfo`."""
    history: HistoryMark
    shards: int
    """How many processes wrote a shard; 0 for a whole checkpoint."""
    switched: dict[str, bool]
    """Each parameter whose `requires_grad` is not as it was built."""
    ever_trainable: list[str]
    """Those that were built frozen, and have been trained since."""
    switched_modes: dict[str, bool]
    """Each module whose `training` is not as it was at the start."""
    prepared: dict[str, list[str]] | None
    """By kind, the classes of what a copied loop gave to the Accelerator. None in format 1, which saved none."""


def manifest_from_format_1(old: dict[str, Any]) -> Manifest:
    state, step = dict(old["state"]), old["state"]["step"]
    owed, metrics = state.pop("owed"), state.pop("figures")
    state |= {
        "validated_step": state.pop("evaluated_step"),
        "visualized_step": None if "draw" in owed else step,
        "tested_step": None if "test" in owed else step,
        "last_skipped_step": step,
        "metrics": metrics,
        "metric_steps": dict.fromkeys(metrics, state["first_step"] + step),
    }
    kept = {key: value for key, value in old.items() if key != "left_out"}
    added: dict[str, Any] = {"ever_trainable": [], "switched_modes": {}, "prepared": None}
    return kept | added | {"state": state, "weights": old["weights"] | {"left_out": old["left_out"]}}  # type: ignore[return-value]
