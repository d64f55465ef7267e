"""Every setting of a run. Each field is a flag and a key of the config file; its docstring is the help."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Suppress

ScheduleName = Literal["constant", "linear", "cosine", "exponential", "step", "milestones", "wsd"]
DEFAULT_STEPS = 1000


@dataclass(frozen=True)
class Schedule:
    """A factor that depends on progress: it rises to 1 during the warm-up and then follows its shape."""

    name: ScheduleName = "constant"
    warmup: int = 0
    start: float = 0.0
    final: float | None = None
    gamma: float = 0.1
    step_size: int | None = None
    milestones: tuple[float, ...] = ()
    decay_share: float = 0.2


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer, its schedule and gradient clipping."""

    name: str = "adamw"
    """adamw, adam, sgd, rmsprop, muon (with AdamW for all but hidden matrices), or any class of torch.optim."""
    lr: float | None = None
    """Peak learning rate. None: the optimizer's own default."""
    weight_decay: float = 0.0
    """Weight decay."""
    options: dict[str, Any] = field(default_factory=dict)
    """Other arguments of the optimizer, like: momentum 0.9 betas [0.9,0.95]."""
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Options by glob over parameter names, like: 'encoder.*' lr_scale=0.1,weight_decay=0. The last match wins."""
    clip: float | None = None
    """Largest norm of the whole gradient."""
    clip_modules: dict[str, float] = field(default_factory=dict)
    """Largest gradient norm by glob, like: encoder 1.0 'heads.*' 0.5. Each norm is logged."""
    schedule: ScheduleName = "constant"
    """Shape of the learning rate after the warm-up; wsd is warm-up, stable, decay."""
    warmup: int = 0
    """Steps over which the learning rate rises to its peak."""
    final: float | None = None
    """Factor at the end of linear, cosine, exponential and wsd. None: 0, or 0.1 for exponential."""
    gamma: float = 0.1
    """Factor of each drop of step and milestones."""
    step_size: int | None = None
    """Steps between the drops of the step schedule."""
    milestones: tuple[float, ...] = ()
    """Where the milestones schedule drops: steps, or shares of the run if below 1."""
    decay_share: float = 0.2
    """Share of the run, after the warm-up, over which wsd decays."""
    schedules: dict[str, Schedule] = field(default_factory=dict)
    """Schedules for other options, like: weight_decay cosine,final=10."""
    max_skips: int = 10
    """Stop after this many steps in a row with a NaN or infinite loss or gradient."""

    @property
    def lr_schedule(self) -> Schedule:
        return Schedule(
            self.schedule, self.warmup, 0.0, self.final, self.gamma, self.step_size, self.milestones, self.decay_share
        )


@dataclass(frozen=True)
class DataConfig:
    """How the training data is drawn."""

    subset: int | None = None
    """Train on a fixed random choice of this many samples of each training set."""
    weights: dict[str, float] = field(default_factory=dict)
    """Weights of the named training sets in the mixture, like: real 3 synthetic 1. Empty: by their lengths."""
    redraw_every: int = 1
    """Epochs between calls of the dataset's set_epoch."""


@dataclass(frozen=True)
class EvalConfig:
    """Validation, testing, the best model and early stopping."""

    every: int | None = 500
    """Steps between evaluations. None: only at the end."""
    every_epochs: float | None = None
    """Epochs between evaluations, in place of --eval.every."""
    at_start: bool = False
    """Also evaluate before the first step."""
    batch_size: int | None = None
    """Samples per forward pass. None: the micro-batch size."""
    samples: int | None = None
    """Validate on a fixed choice of this many samples of each set. Tests use every sample."""
    test_every: int | None = None
    """Steps between runs of the test sets. None: only at the end."""
    best: str | None = None
    """Keep the weights with the best value of this metric, like val/loss, and test with them."""
    direction: Literal["auto", "min", "max"] = "auto"
    """Which way is better. auto: max for names like psnr, ssim, iou, accuracy, auc or f1, else min."""
    patience: int | None = None
    """Stop after this many evaluations in a row without improvement."""
    min_improvement: float = 0.0
    """How much better than the best so far a value must be to count."""
    save_metrics: bool = False
    """With --eval-only: write each sample's metrics to a CSV file."""
    save_outputs: bool = False
    """With --eval-only: write what the task's predict_outputs gives for each sample."""


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are written and which are kept."""

    every: int | None = 500
    """Steps between checkpoints. None: only for a new best, on a stop and at the end."""
    every_epochs: float | None = None
    """Epochs between checkpoints, in place of --checkpoint.every."""
    every_minutes: float | None = None
    """Minutes of training between checkpoints, in place of --checkpoint.every."""
    never: bool = False
    """Write no checkpoints at all: a stopped run starts over."""
    keep: int = 3
    """How many of the newest checkpoints to keep. The best one is kept too."""
    keep_every: int | None = None
    """Also save at each multiple of this many steps, and keep those for good."""
    leave_out_frozen: bool = False
    """Leave frozen parameters out; a resume takes them from build_model and --init-from."""
    leave_out: tuple[str, ...] = ()
    """Globs of frozen parameters or constant buffers to leave out likewise."""
    remote: str | None = None
    """Mirror checkpoints to this fsspec URL, like s3://bucket/run, and resume from there."""


@dataclass(frozen=True)
class LogConfig:
    """What is logged, and how often."""

    every: int = 10
    """Steps between records of the training figures."""
    level: Literal["debug", "info", "warning"] = "info"
    """Least level of the lines that are printed. The log files hold every level."""
    gradients_every: int | None = None
    """Steps between analyses of each loss term's gradient."""
    gradients_at: str | None = None
    """Analyse gradients at the output of this module. None: at the parameters."""


@dataclass(frozen=True)
class MediaConfig:
    """Pictures, videos, meshes and text from the task's visualize."""

    val_every: int | None = None
    """Steps between drawings of validation samples. None: with each evaluation."""
    train_every: int | None = None
    """Steps between drawings of the training batch. None: never."""
    samples: int = 4
    """Most samples to draw. 0: draw nothing."""
    fps: float = 15.0
    """Frames per second of videos."""


@dataclass(frozen=True)
class TrackConfig:
    """Trackers besides TensorBoard."""

    to: tuple[str, ...] = ()
    """Names of Accelerate's trackers, like wandb or mlflow."""
    project: str = "accel-train"
    """The tracker's project."""
    entity: str | None = None
    """The Weights & Biases user or team."""
    name: str | None = None
    """The run's name. None: that of its folder."""
    artifacts: Literal["none", "final", "all"] = "final"
    """What Weights & Biases stores: nothing, the best and the final model, or every checkpoint too."""


@dataclass(frozen=True)
class DistributedConfig:
    """How several processes work together."""

    find_unused_parameters: bool = True
    """Allow parameters that get no gradient in a step. Off is a little faster."""
    bucket_mb: int = 25
    """Size of DDP's gradient buckets, in MiB."""
    bucket_views: bool = False
    """Keep gradients inside the buckets, which saves one copy of them."""
    broadcast_buffers: bool = True
    """Give every process the first one's buffers at each step."""
    sync_batch_norm: bool = False
    """Take batch-norm statistics over all processes (GPUs only)."""
    backend: str | None = None
    """The torch.distributed backend. None: nccl on GPUs, gloo on CPUs."""
    timeout_minutes: float = 30.0
    """How long a process waits for the others."""
    shard: bool = False
    """Shard parameters, gradients and optimizer state with FSDP2. An FSDP launch config turns this on."""
    shard_modules: tuple[str, ...] = ()
    """Class names of the modules that are gathered one at a time. Empty: the members of each ModuleList."""


@dataclass(frozen=True)
class CudaConfig:
    """Settings that only matter on CUDA."""

    tf32: bool = False
    """Use TF32 for float32 products and convolutions."""
    cudnn_benchmark: bool = False
    """Let cuDNN time its algorithms; for inputs of a fixed shape."""
    allocator: str | None = None
    """Settings of the allocator, like expandable_segments:True."""


@dataclass(frozen=True)
class Phase:
    """Where one phase stands in a run of several. Set by the phase runner, never by the user."""

    name: str
    top: Path
    run_id: str
    first_step: int
    history_mark: dict[str, Any] | None
    seen_terms: list[str]
    later: dict[str, "Config"]
    """The phases to come that must have this one's parameters, so that their globs can be checked now."""


@dataclass(frozen=True)
class Config:
    """The run."""

    out: Path | None = None
    """The run folder; if it holds a run, that run goes on. May contain {time}. None: runs/<task>."""
    steps: int | None = None
    """Length in optimizer steps. With no length at all: 1000."""
    epochs: float | None = None
    """Length in epochs, rounded up to whole steps."""
    minutes: float | None = None
    """Length in minutes of training, without evaluation, summed over restarts. Not bit-repeatable."""
    batch_size: int = 32
    """Samples per optimizer step, over all processes."""
    micro_batch_size: int | None = None
    """Samples per forward pass. None: the batch over the processes, or on resume the run's own size."""
    seed: int = 0
    """Seed of the weights, the order of samples and every random draw."""
    workers: int = 0
    """Loader processes per training process."""
    precision: Literal["no", "bf16", "fp16"] | None = None
    """Mixed precision. None: the launch config's."""
    compile: bool = False
    """Compile the task's losses with torch.compile."""
    recompute: tuple[str, ...] = ()
    """Globs of modules whose activations are computed again in the backward pass, to save memory."""
    deterministic: bool = False
    """Allow only deterministic algorithms, for bit-identical results on a GPU. A CPU always prefers them."""
    loss_weights: dict[str, float] = field(default_factory=dict)
    """Weights by term, like: mse 1 psnr 0. A term of weight 0 is only logged."""
    loss_schedules: dict[str, Schedule] = field(default_factory=dict)
    """Schedules for loss weights, like: smooth exponential,final=0.01,warmup=100."""
    freeze: tuple[str, ...] = ()
    """Globs of modules or parameters that stay as they are, batch-norm statistics included."""
    ema_decay: float | None = None
    """Keep a moving average of the weights, and use it for evaluation and export."""
    init_from: Path | None = None
    """Start from these weights: a run folder, a safetensors file, or a .pt or .pth state dict."""
    init_strict: bool = True
    """Refuse weights that do not fit exactly. Off: load what fits and list the rest."""
    resume: Path | None = None
    """Go on from this checkpoint folder, of this run or of another."""
    accept_changes: bool = False
    """Go on with a run although its settings or data have changed."""
    fresh: bool = False
    """Set the run in --out aside and start over."""
    eval_only: bool = False
    """Evaluate the run in --out, or the weights of --init-from, and train nothing."""
    dry_run: bool = False
    """Take a step, evaluate, draw, save and reload, and keep nothing."""
    profile: bool = False
    """Write a torch.profiler trace of a few steps to logs/."""
    note: str | None = None
    """Your own words, kept with the run."""
    last_phase: str | None = None
    """End the run after the phase of this name."""
    phases: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Settings by phase, in order, like: warm steps=100 tune steps=50,optim.lr=1e-4."""

    optim: OptimConfig = OptimConfig()
    data: DataConfig = DataConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    media: MediaConfig = MediaConfig()
    track: TrackConfig = TrackConfig()
    distributed: DistributedConfig = DistributedConfig()
    cuda: CudaConfig = CudaConfig()

    _phase: Suppress[Phase | None] = field(default=None, repr=False)
