"""Features that each work alone, and are refused together. docs/refused.md prints this table."""

from typing import NamedTuple

from accel_train.base.errors import UserError

SHARDING, EXACT_SUM, FP16 = "sharding (FSDP2)", "--distributed.exact-sum", "--precision fp16"
BATCH_SAMPLER, BATCH_LOSSES = "Data.batch_sampler", "batch_losses"
CLOSURE, SECOND_OPTIMIZER = "an optimizer that steps with a closure", "a second prepared optimizer"
GRADIENT_ANALYSIS, SYNC_BATCH_NORM = "--log.gradients-every", "--distributed.sync-batch-norm"
EMPTY_MICRO_BATCH = "a micro-batch with a count of 0"


class Pair(NamedTuple):
    first: str
    second: str
    why: str
    instead: str


USE_DDP, USE_BF16, LEAVE_OUT = "Use DDP", "Use bf16", "Leave one of the two out"
SAME_BACKWARD = "every process must run the same backward pass"
OWN_ORDER = "the sampler alone chooses the samples"

PAIRS = {
    "sharded fp16": Pair(SHARDING, FP16, "Accelerate's loss scaler cannot read shards", USE_BF16),
    "sharded exact sum": Pair(SHARDING, EXACT_SUM, "each reduces the gradients in its own way", LEAVE_OUT),
    "sharded analysis": Pair(SHARDING, GRADIENT_ANALYSIS, "a term's own gradient cannot be taken at shards", USE_DDP),
    "sharded optimizer": Pair(
        SHARDING, "the optimizers Muon, Adafactor, SparseAdam and LBFGS", "they need whole tensors", "Use AdamW or SGD"
    ),
    "sharded closure": Pair(SHARDING, CLOSURE, "its steps need whole gradients", USE_DDP),
    "sharded scalar": Pair(SHARDING, "a parameter without dimensions", "it has no rows", "Give it the shape (1,)"),
    "sharded hook": Pair(SHARDING, "a gradient hook on a parameter", "FSDP2 replaces the parameter", USE_DDP),
    "sharded max_norm": Pair(
        SHARDING, "an embedding with max_norm", "it rescales a copy that is thrown away", "Rescale it in after_step"
    ),
    "sharded trial": Pair(
        SHARDING,
        "--micro-batch-size auto for a model that exists before build_model",
        "the trials would shard it for good",
        "Make it in build_model, or give a size",
    ),
    "sharded export": Pair(
        SHARDING,
        "an export of a model that exists before build_model",
        "the export needs a second, whole one",
        "Make it in build_model, or return a copy",
    ),
    "sharded columns": Pair(
        SHARDING,
        "parameters that are split other than along their first dimension, over all processes",
        "checkpoints hold rows",
        "Leave the sharding to the run",
    ),
    "sharded growth": Pair(
        SHARDING, "a before_step that replaces a parameter", "FSDP2 holds on to the old one", USE_DDP
    ),
    "sharded empty": Pair(SHARDING, EMPTY_MICRO_BATCH, SAME_BACKWARD, "Use a larger --micro-batch-size, or plain DDP"),
    "sharded derivative": Pair(
        SHARDING,
        "an evaluation that takes a derivative at the parameters",
        "they are gathered without a graph",
        "Take it at the inputs, or use DDP",
    ),
    "sharded viewer": Pair(
        SHARDING, "--view", "no process has the whole model", "Beside the run: accel-train view RUN"
    ),
    "synchronised empty": Pair(SYNC_BATCH_NORM, EMPTY_MICRO_BATCH, SAME_BACKWARD, "Use a larger --micro-batch-size"),
    "synchronised on CPUs": Pair(SYNC_BATCH_NORM, "CPU processes", "torch's needs GPUs", "Leave it out"),
    "exact sum of any count": Pair(
        EXACT_SUM, "other numbers of processes", "it adds in a balanced tree", "Use a power of two"
    ),
    "exact sum in fp16": Pair(EXACT_SUM, FP16, "the loss scale depends on the split", USE_BF16),
    "exact sum synchronised": Pair(EXACT_SUM, SYNC_BATCH_NORM, "its statistics depend on the split", LEAVE_OUT),
    "exact sum of batch losses": Pair(EXACT_SUM, BATCH_LOSSES, "one pass of each process takes that loss", LEAVE_OUT),
    "exact sum of shards": Pair(
        EXACT_SUM, "a stream that shards or splits itself", "its batches depend on the split", LEAVE_OUT
    ),
    "exact sum by the clock": Pair(EXACT_SUM, "a length in --minutes", "its rates depend on the clock", "Give --steps"),
    "exact sum with closure": Pair(EXACT_SUM, CLOSURE, "the loss that it sees depends on the split", LEAVE_OUT),
    "exact sum with state": Pair(
        EXACT_SUM,
        "state that forward passes update",
        "it depends on which micro-batches a process takes",
        "Use GroupNorm or LayerNorm, --freeze those layers, or update it in after_step",
    ),
    "exact sum with second optimizer": Pair(
        EXACT_SUM,
        SECOND_OPTIMIZER,
        "its gradients are added by DDP",
        "Make its parameters part of the task's model, and return both optimizers from build_optimizer",
    ),
    "closure in fp16": Pair(CLOSURE, FP16, "torch's loss scaler takes no closure", USE_BF16),
    "second optimizer in fp16": Pair(
        SECOND_OPTIMIZER,
        FP16,
        "Accelerate would unscale its gradients twice",
        "Use bf16, or return both optimizers from the task's build_optimizer",
    ),
    "rows under LBFGS": Pair("with_rows", "LBFGS", "its history has no rows", "Use another optimizer"),
    "rows of unknown state": Pair(
        "with_rows",
        "optimizer state that it does not know",
        "it cannot tell what that is for the new rows",
        "Use another optimizer, or assign a plain nn.Parameter, whose state starts afresh",
    ),
    "sampler sized by auto": Pair(BATCH_SAMPLER, "--micro-batch-size auto", "the sampler sizes its batches", LEAVE_OUT),
    "sampler of a stream": Pair(BATCH_SAMPLER, "a stream", "that has no indices", LEAVE_OUT),
    "sampler of several sets": Pair(BATCH_SAMPLER, "several training sets", OWN_ORDER, "Join them in a ConcatDataset"),
    "sampler with sample weights": Pair(BATCH_SAMPLER, "Data.sample_weights", OWN_ORDER, "Weigh them in the sampler"),
    "sampler with weights": Pair(BATCH_SAMPLER, "--data.weights", OWN_ORDER, "Weigh them in the sampler"),
    "sampler of a subset": Pair(BATCH_SAMPLER, "--data.subset", OWN_ORDER, "Shorten the sampler"),
    "changing stream in workers": Pair(
        "--workers", "a stream that before_step or after_step changes", "they hold copies of it", "Use --workers 0"
    ),
    "stream in a mixture": Pair(
        "a stream", "mixtures or sample weights", "those need indices", "Mix inside one stream"
    ),
}


class RefusedPair(UserError):
    """The message of one row, with what is particular to this run."""

    def __init__(self, name: str, found: str = "") -> None:
        super().__init__(name, found)
        self.name, self._found = name, found

    def __str__(self) -> str:
        first, second, why, instead = PAIRS[self.name]
        found = f" ({self._found})" if self._found else ""
        subject = first[0].upper() + first[1:] if " " in first and first[0] != "-" else first
        return f"{subject} does not work with {second}{found}: {why}. {instead}."


def refuse_pairs(is_used: dict[str, object]) -> None:
    """Raise for the first of these rows that applies."""
    for name, applies in is_used.items():
        if applies:
            raise RefusedPair(name)
