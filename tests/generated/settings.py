"""The settings that a run is drawn from, and the flags that none of them has, each with its reason."""

from generated.choices import Choice


def optimizer(name, flags, tags="", **fields):
    return Choice(name, f"--optim.name {name} {flags}", "optimizer", tags, **fields)


def neutral(name, flags, tags="", **fields):
    return Choice(name, flags, tags=f"neutral {tags}", **fields)


BY_FLAGS = {"senseless": "own-optimizer lbfgs"}
SETTINGS = [
    Choice("epochs", "--epochs 3", "length", "own", senseless="shards"),
    Choice("phases", "--phases one steps=6 two steps=6,from_best=false,seed=4", "length", "own"),
    Choice("larger-batch", "--batch-size 16", senseless="BatchSampler"),
    Choice("four-micro-batches", "--micro-batches 4", "split"),
    Choice("one-micro-batch", "--micro-batches 1", "split", senseless="two"),
    Choice("auto", "--micro-batch-size auto", "split", senseless="two exact-sum", weight=0.4),
    Choice("seed", "--seed 3 --data.seed 5"),
    Choice("bf16", "--precision bf16", "precision", "own 16-bits"),
    Choice("fp16", "--precision fp16", "precision", "own 16-bits", refused="closure shard exact-sum", weight=0.6),
    Choice("loss-weights", "--loss-weights mse 0.5 soft 2"),
    Choice("loss-schedule", "--loss-schedules soft linear,warmup=3", tags="own"),
    Choice("freeze", "--freeze blocks.0", "frozen"),
    Choice("frozen-head", "--freeze head --export-trainable-only", "frozen", senseless="MetaDevice"),
    Choice("left-out", "--freeze blocks.0 --checkpoint.leave-out-frozen", "frozen", senseless="MetaDevice"),
    Choice("left-out-by-name", "--freeze blocks.0 --checkpoint.leave-out blocks.0", "frozen", senseless="MetaDevice"),
    Choice("ema", "--ema-decay 0.8", "average"),
    Choice("ema-and-raw", "--ema-decay 0.8 --eval.weights both", "average"),
    Choice("init-from", "--init-from {start} --no-init-strict", tags="own"),
    optimizer("sgd", "--optim.lr 0.03 --optim.options momentum 0.9"),
    optimizer("rmsprop", "--optim.lr 0.003 --optim.options eps 1e-4"),
    optimizer("adafactor", "--optim.lr 0.01", "own", refused="shard"),
    optimizer("muon", "--optim.lr 0.01", "own chaotic", refused="shard"),
    optimizer("lbfgs", "--optim.lr 0.02 --optim.options max_iter 2", "closure own chaotic", weight=0.5),
    Choice("weight-decay", "--optim.weight-decay 0.1", **BY_FLAGS),
    Choice("groups", "--optim.groups head lr_scale=2", tags="own", **BY_FLAGS),
    Choice("clip", "--optim.clip 0.5 --optim.max-skips 8"),
    Choice("clip-modules", "--optim.clip-modules blocks.1 0.1"),
    Choice("cosine", "--optim.schedule cosine --optim.warmup 3 --optim.final 0.1", "rate"),
    Choice("drops", "--optim.schedule step --optim.step-size 4 --optim.gamma 0.5", "rate"),
    Choice("milestones", "--optim.schedule milestones --optim.milestones 3 8", "rate"),
    Choice("wsd", "--optim.schedule wsd --optim.decay-share 0.5", "rate", "own"),
    Choice("plateau", "--optim.schedule plateau --optim.patience 0", "rate", "own", needs="best"),
    Choice("decay-schedule", "--optim.schedules weight_decay linear", tags="own", needs="weight-decay"),
    Choice("subset", "--data.subset 16", senseless="shards", weight=0.7),
    Choice("data-weights", "--data.weights a 1 b 3", needs="Mixture", weight=4),
    Choice("redraw-every", "--data.redraw-every 2", needs="RedrawnSet", weight=4),
    Choice(
        "best", "--eval.every 2 --eval.best val/loss --eval.direction min --eval.min-improvement 0.02", "evaluation"
    ),
    Choice("patience", "--eval.patience 3", tags="own", needs="best"),
    neutral("workers", "--workers 1", slot="loading"),
    neutral("two-workers", "--workers 2", "workers", slot="loading", weight=0.3),
    neutral("recompute", "--recompute blocks.*", weight=2),
    neutral("compile", "--compile", "rounds", weight=0),
    neutral("deterministic", "--deterministic"),
    neutral("evaluations", "--eval.every 3 --eval.at-start --eval.test-every 5", slot="evaluation"),
    neutral("by-epochs", "--eval.every-epochs 1 --checkpoint.every-epochs 1", slot="evaluation"),
    neutral("small-evaluations", "--eval.batch-size 2 --eval.samples 5", senseless="best"),
    neutral("pictures", "--media.val-every 4 --media.train-every 3 --media.samples 2"),
    neutral("logs", "--log.every 1"),
    neutral("analysis", "--log.gradients-every 2", refused="shard", weight=0.7),
    neutral("analysis-inside", "--log.gradients-at blocks.1", needs="analysis", weight=2),
    neutral("kept-checkpoints", "--checkpoint.keep-every 4"),
    neutral("copied-loop", "", slot="loop"),
    Choice("loop-with-state", "", "loop", "own"),
    Choice("loop-that-edits-gradients", "", "loop", "own"),
    neutral("exact-sum", "--distributed.exact-sum", "rounds", refused="stateful closure shard", weight=0.15),
    Choice("two", slot="launch", tags="launched", weight=0),
    Choice("stand-in", slot="launch", tags="launched", senseless="compile auto", weight=0),
    neutral("shard", "--distributed.shard", "rounds", needs="two", refused="closure", weight=2.5),
    neutral("shard-layers", "--distributed.shard-modules Linear", "rounds", needs="shard", weight=2),
    neutral("all-used", "--distributed.no-find-unused-parameters", needs="two", senseless="Masks", weight=2),
    neutral("buckets", "--distributed.bucket-mb 1 --distributed.bucket-views", needs="two", weight=2),
    Choice("own-buffers", "--distributed.no-broadcast-buffers", needs="two", weight=2),
    Choice("cuda", "--cuda.tf32 --cuda.cudnn-benchmark", needs="stand-in", senseless="deterministic", weight=2),
]
DEFAULTS = {"length": "--steps 12", "split": "--micro-batches 2", "optimizer": "--optim.lr 0.01"}
"""For a slot that a draw leaves empty."""
LOOP_EDITS = {
    "copied-loop": None,
    "loop-with-state": "Keep state, change the rate, and log",
    "loop-that-edits-gradients": "Edit the gradients",
}

NOT_DRAWN = {
    "the laws give them": "out resume eval_only checkpoint.every checkpoint.keep log.level",
    "they choose what a command does": "accept_changes fresh dry_run last_phase checkpoint.never view",
    "they follow the clock": "minutes checkpoint.every_minutes distributed.timeout_minutes",
    "they only write or show": (
        "profile note media.fps eval.save_metrics eval.save_outputs checkpoint.remote viewer.host viewer.port "
        "track.to track.project track.entity track.name track.artifacts"
    ),
    "they need a GPU": "distributed.sync_batch_norm distributed.backend cuda.allocator",
}
METHODS_NOT_DRAWN = {"import_weights", "export_evaluation", "render_view", "viewpoints"}
"""A training run calls none of them, unless it starts from a file of the task's own format."""
