"""Every setting of a run. Each field is a flag and a key of the config file; its docstring is the help."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import Suppress

from accel_train.config.feedback import Feedback
from accel_train.config.traits import (
    COMMON,
    COMPARED_APART,
    FREE,
    INTERVAL,
    LENGTH,
    NOT_NEGATIVE,
    OF_LAUNCH,
    ONE_OFF,
    PER_MACHINE,
    PICKS_BEST,
    POSITIVE,
    WHOLE_RUN,
)

ScheduleName = Literal["constant", "linear", "cosine", "exponential", "step", "milestones", "wsd", "plateau"]
Duration = int | float | str
"""Steps (500), a share of the run if below 1 (0.05), or epochs ("2epochs")."""
DEFAULT_STEPS = 1000


@dataclass(frozen=True)
class Schedule:
    """A factor that depends on progress: it rises to 1 during the warm-up and then follows its shape."""

    name: ScheduleName = "constant"
    warmup: Duration = 0
    start: float = 0.0
    final: float | None = None
    gamma: float = 0.1
    step_size: Duration | None = None
    milestones: tuple[Duration, ...] = ()
    decay_share: float = 0.2
    patience: int = 2
    delay: Duration = 0
    """The factor is 0 for this long, and the warm-up follows."""


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer, its schedule and gradient clipping."""

    name: str = "adamw"
    """adamw, adam, sgd, rmsprop, muon (with AdamW for all but hidden matrices), or any class of torch.optim."""
    lr: Annotated[float | None, NOT_NEGATIVE, COMMON] = None
    """Peak learning rate. None: the optimizer's own default."""
    weight_decay: Annotated[float, NOT_NEGATIVE] = 0.0
    """Weight decay."""
    options: dict[str, Any] = field(default_factory=dict)
    """Other arguments of the optimizer, like: momentum 0.9 betas [0.9,0.95]."""
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Options by glob over parameter names, like: 'encoder.*' lr_scale=0.1,weight_decay=0. Matches add up."""
    clip: Annotated[float | None, POSITIVE, COMMON] = None
    """Largest norm of the whole gradient."""
    clip_modules: dict[str, float] = field(default_factory=dict)
    """Largest gradient norm by glob, like: encoder 1.0 'heads.*' 0.5. Each norm is logged."""
    schedule: Annotated[ScheduleName, COMMON] = "constant"
    """Shape of the learning rate after the warm-up; wsd is warm-up, stable, decay; plateau follows --eval.best."""
    warmup: Annotated[Duration, COMMON] = 0
    """How long the learning rate rises: steps, a share of the run if below 1, or epochs like 2epochs."""
    final: float | None = None
    """Factor at the end of linear, cosine, exponential and wsd; plateau's floor. None: 0, or 0.1 for exponential."""
    gamma: float = 0.1
    """Factor of each drop of step, milestones and plateau."""
    step_size: Duration | None = None
    """Time between the drops of the step schedule, in the units of the warm-up."""
    milestones: tuple[Duration, ...] = ()
    """Where the milestones schedule drops, in the units of the warm-up."""
    decay_share: float = 0.2
    """Share of the run, after the warm-up, over which wsd decays."""
    schedules: dict[str, Schedule] = field(default_factory=dict)
    """Schedules for other options or for one group, like: weight_decay cosine,final=10 lr/head linear."""
    max_skips: Annotated[int, POSITIVE, FREE] = 10
    """Stop after this many steps in a row with a NaN or infinite loss or gradient."""
    patience: Annotated[int, NOT_NEGATIVE] = 2
    """Validations in a row without improvement that the plateau schedule allows; at the next one it drops."""

    @property
    def lr_schedule(self) -> Schedule:
        """The flags of the learning rate's schedule, as one `Schedule`."""
        shape = (self.final, self.gamma, self.step_size, self.milestones, self.decay_share, self.patience)
        return Schedule(self.schedule, self.warmup, 0.0, *shape)


@dataclass(frozen=True)
class DataConfig:
    """How the training data is drawn."""

    subset: Annotated[int | None, POSITIVE] = None
    """Train on a fixed random choice of this many samples of each training set."""
    weights: dict[str, float] = field(default_factory=dict)
    """Weights of the named training sets in the mixture, like: real 3 synthetic 1. Empty: by their lengths."""
    redraw_every: Annotated[int, POSITIVE] = 1
    """Epochs between calls of the dataset's set_epoch."""
    seed: Annotated[int | None, NOT_NEGATIVE] = None
    """Seed of build_data, and so of a random split, and of --data.subset. None: that of --init-from, else --seed."""


@dataclass(frozen=True)
class EvalConfig:
    """Validation, testing, the best model and early stopping."""

    every: Annotated[int | None, POSITIVE, INTERVAL, PICKS_BEST, COMMON] = 500
    """Steps between evaluations. None: only at the end."""
    every_epochs: Annotated[float | None, POSITIVE, INTERVAL, PICKS_BEST] = None
    """Epochs between evaluations, in place of --eval.every."""
    at_start: Annotated[bool, FREE] = False
    """Also evaluate before the first step."""
    batch_size: Annotated[int | None, POSITIVE, FREE] = None
    """Samples per forward pass. None: the micro-batch size."""
    samples: Annotated[int | None, POSITIVE] = None
    """Validate on a fixed choice of this many samples of each set. Tests use every sample."""
    test_every: Annotated[int | None, POSITIVE, FREE] = None
    """Steps between runs of the test sets. None: only at the end."""
    best: Annotated[str | None, COMMON] = None
    """Keep the weights with the best value of this metric, like val/loss, and test with them."""
    direction: Literal["auto", "min", "max"] = "auto"
    """Which way is better. auto: min for a loss term, else by the name, like max for psnr, mIoU or accuracy."""
    patience: Annotated[int | None, POSITIVE] = None
    """Stop after this many evaluations in a row without improvement."""
    min_improvement: Annotated[float, NOT_NEGATIVE] = 0.0
    """How much better than the best so far a value must be to count."""
    save_metrics: Annotated[bool, FREE] = False
    """With --eval-only: write each sample's metrics to a CSV file."""
    save_outputs: Annotated[bool, FREE] = False
    """With --eval-only: write what the task's predict_outputs gives for each sample."""
    weights: Annotated[Literal["average", "raw", "both"], PICKS_BEST] = "average"
    """Which weights are scored when there is an EMA. both: the raw ones too, as val/raw/NAME."""


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are written and which are kept."""

    every: Annotated[int | None, POSITIVE, INTERVAL, COMMON] = 500
    """Steps between checkpoints. None: only for a new best, on a stop and at the end."""
    every_epochs: Annotated[float | None, POSITIVE, INTERVAL] = None
    """Epochs between checkpoints, in place of --checkpoint.every."""
    every_minutes: Annotated[float | None, POSITIVE, INTERVAL] = None
    """Minutes of training between checkpoints, in place of --checkpoint.every."""
    never: bool = False
    """Write no checkpoints at all: a stopped run starts over."""
    keep: Annotated[int, POSITIVE] = 3
    """How many of the newest checkpoints to keep. The best one is kept too."""
    keep_every: Annotated[int | None, POSITIVE] = None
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

    every: Annotated[int, POSITIVE] = 10
    """Steps between records of the training metrics."""
    level: Annotated[Literal["debug", "info", "warning"], PER_MACHINE] = "info"
    """Least level of the lines that are printed. The log files hold every level."""
    gradients_every: Annotated[int | None, POSITIVE] = None
    """Steps between analyses of each loss term's gradient."""
    gradients_at: str | None = None
    """Analyse gradients at the output of this module. None: at the parameters."""


@dataclass(frozen=True)
class MediaConfig:
    """Pictures, videos, meshes and text from the task's visualize."""

    val_every: Annotated[int | None, POSITIVE] = None
    """Steps between visualisations of validation samples. None: with each evaluation."""
    train_every: Annotated[int | None, POSITIVE] = None
    """Steps between visualisations of the training batch. None: never."""
    samples: Annotated[int, NOT_NEGATIVE] = 4
    """Most samples to visualise. 0: none."""
    fps: Annotated[float, POSITIVE] = 15.0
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
    name: Annotated[str | None, PER_MACHINE] = None
    """The run's name. None: that of its folder."""
    artifacts: Literal["none", "final", "all"] = "none"
    """Which weights go to Weights & Biases: none, the best and the final model, or every checkpoint too."""


@dataclass(frozen=True)
class DistributedConfig:
    """How several processes work together."""

    find_unused_parameters: Annotated[bool, FREE] = True
    """Allow parameters that get no gradient in a step. Off is a little faster."""
    bucket_mb: Annotated[int, POSITIVE, FREE] = 25
    """Size of DDP's gradient buckets, in MiB."""
    bucket_views: Annotated[bool, FREE] = False
    """Keep gradients inside the buckets, which saves one copy of them."""
    broadcast_buffers: bool = True
    """Give every process the first one's buffers at each step."""
    sync_batch_norm: bool = False
    """Take batch-norm statistics over all processes (GPUs only)."""
    backend: Annotated[str | None, FREE] = None
    """The torch.distributed backend. None: nccl on GPUs, gloo on CPUs."""
    timeout_minutes: Annotated[float, POSITIVE, FREE] = 30.0
    """How long a process waits for the others within a step. Data, evaluation and exports may take any time."""
    shard: Annotated[bool, FREE] = False
    """Shard parameters, gradients and optimizer state with FSDP2. An FSDP launch config turns this on."""
    shard_modules: Annotated[tuple[str, ...], FREE] = ()
    """Class names of the modules that are gathered one at a time. Empty: the members of each ModuleList."""
    exact_sum: bool = False
    """Add gradients in a fixed order: the same bits on 1, 2, 4, 8... processes. Needs a micro-batch size."""


@dataclass(frozen=True)
class CudaConfig:
    """Settings that only matter on CUDA."""

    tf32: bool = False
    """Use TF32 for float32 products and convolutions. Off: torch's own settings stay."""
    cudnn_benchmark: bool = False
    """Let cuDNN time its algorithms; for inputs of a fixed shape."""
    allocator: Annotated[str | None, FREE, PER_MACHINE] = None
    """Settings of the allocator, like expandable_segments:True."""


@dataclass(frozen=True)
class ViewerConfig:
    """Where the viewer listens."""

    host: str = "127.0.0.1"
    """The address. With 0.0.0.0, anyone on the network can look, and pause or stop the run."""
    port: Annotated[int, POSITIVE] = 8080
    """The port, or the next free one."""


@dataclass(frozen=True)
class Phase:
    """Where one phase stands in a run of several. Set by the phase runner, never by the user."""

    name: str
    top: Path
    run_id: str
    first_step: int
    history_mark: Any
    seen_terms: list[str]
    is_last: bool
    later: dict[str, "Config"]
    """The phases to come that must have this one's parameters, so that their globs can be checked now."""
    follows_another: bool = False


@dataclass(frozen=True)
class Call:
    """How the loop is called. It is no setting, and travels in the config because a loop takes no other argument."""

    phase: Phase | None = None
    is_trial: bool = False
    """A few steps in a folder that is thrown away, as --dry-run, `check` and `replay` take."""
    is_command: bool = False
    """The process ends with the run, so no caller goes on with the model."""
    feedback: Feedback | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Config:
    """The settings of a run. A copy of the loop may subclass it, for flags of its own."""

    out: Annotated[Path | None, FREE, WHOLE_RUN, OF_LAUNCH, PER_MACHINE, COMMON] = None
    """The run folder; if it holds a run, that run resumes. May contain {time}. None: runs/<task>."""
    steps: Annotated[int | None, POSITIVE, LENGTH, COMMON] = None
    """Length in optimizer steps. With no length at all: 1000."""
    epochs: Annotated[float | None, POSITIVE, LENGTH, COMMON] = None
    """Length in epochs, rounded up to whole steps."""
    minutes: Annotated[float | None, POSITIVE, LENGTH] = None
    """Length in minutes of training, without evaluation, summed over restarts. Not bit-repeatable."""
    batch_size: Annotated[int, POSITIVE, COMMON] = 32
    """Samples per optimizer step, over all processes."""
    micro_batch_size: Annotated[int | Literal["auto"] | None, POSITIVE, COMPARED_APART, COMMON] = None
    """Samples per forward pass. auto: the most that fit. None: the batch over the processes, or the run's own."""
    seed: Annotated[int, NOT_NEGATIVE, COMMON] = 0
    """Seed of the weights, the order of samples and every random draw."""
    workers: Annotated[int, NOT_NEGATIVE, FREE, OF_LAUNCH, PER_MACHINE, COMMON] = 0
    """Loader processes per training process."""
    precision: Annotated[Literal["no", "bf16", "fp16"] | None, COMMON] = None
    """Mixed precision. None: the launch config's."""
    compile: bool = False
    """Compile the task's losses with torch.compile."""
    recompute: Annotated[tuple[str, ...], FREE] = ()
    """Globs of modules whose activations are computed again in the backward pass, to save memory."""
    deterministic: bool = False
    """Allow only deterministic algorithms, for bit-identical results on a GPU. A CPU always prefers them."""
    loss_weights: dict[str, float] = field(default_factory=dict)
    """Weights by term, like: mse 1 psnr 0. A term of weight 0 is only logged."""
    loss_schedules: dict[str, Schedule] = field(default_factory=dict)
    """Schedules for loss weights, like: smooth exponential,final=0.01 gan constant,delay=0.5."""
    freeze: tuple[str, ...] = ()
    """Globs of modules or parameters that stay as they are, batch-norm statistics included."""
    ema_decay: Annotated[float | None, COMMON] = None
    """Keep an exponential moving average (EMA) of the weights, and use it for evaluation and export."""
    init_from: Annotated[Path | None, FREE, WHOLE_RUN, OF_LAUNCH, PER_MACHINE, COMMON] = None
    """Start from these weights: a run, a Hugging Face folder, a safetensors file, or a .pt or .pth state dict."""
    init_strict: Annotated[bool, FREE, OF_LAUNCH] = True
    """Refuse weights that do not fit exactly. Off: load what fits and list the rest."""
    resume: Annotated[Path | None, ONE_OFF, WHOLE_RUN] = None
    """Resume from this checkpoint folder, of this run or of another."""
    accept_changes: Annotated[bool, ONE_OFF] = False
    """Resume a run although its settings, data or task have changed."""
    fresh: Annotated[bool, ONE_OFF, WHOLE_RUN, COMMON] = False
    """Set the run in --out aside and start over."""
    eval_only: Annotated[bool, ONE_OFF, WHOLE_RUN, COMMON] = False
    """Evaluate the run in --out, or the weights of --init-from, and train nothing."""
    dry_run: Annotated[bool, ONE_OFF, WHOLE_RUN, COMMON] = False
    """Take a step, evaluate, visualise, save and reload, and keep nothing."""
    profile: Annotated[bool, FREE] = False
    """Write a torch.profiler trace of a few steps to logs/."""
    note: Annotated[str | None, FREE, PER_MACHINE] = None
    """Your own words, kept with the run."""
    last_phase: Annotated[str | None, FREE, WHOLE_RUN] = None
    """End the run after the phase of this name."""
    phases: Annotated[dict[str, dict[str, Any]], WHOLE_RUN] = field(default_factory=dict)
    """Settings by phase, in order, like: warm steps=100 tune steps=50,optim.lr=1e-4."""
    micro_batches: Annotated[int | None, POSITIVE, COMPARED_APART] = field(default=None, kw_only=True)
    """Micro-batches per step, over all processes; for a batch sampler. None: one each, or on resume the run's own."""
    export_trainable_only: Annotated[bool, FREE] = field(default=False, kw_only=True)
    """Leave frozen weights out of model.safetensors, best.safetensors and checkpoints; loading rebuilds them."""
    view: Annotated[bool, ONE_OFF, WHOLE_RUN] = field(default=False, kw_only=True)
    """Watch the scene in the browser while it trains."""

    optim: OptimConfig = OptimConfig()
    data: DataConfig = DataConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: Annotated[CheckpointConfig, FREE, OF_LAUNCH] = CheckpointConfig()
    log: Annotated[LogConfig, FREE] = LogConfig()
    media: Annotated[MediaConfig, FREE] = MediaConfig()
    track: Annotated[TrackConfig, FREE, OF_LAUNCH] = TrackConfig()
    distributed: Annotated[DistributedConfig, OF_LAUNCH] = DistributedConfig()
    cuda: CudaConfig = CudaConfig()
    viewer: Annotated[ViewerConfig, FREE, WHOLE_RUN, OF_LAUNCH, PER_MACHINE] = field(
        default=ViewerConfig(), kw_only=True
    )

    _call: Suppress[Call] = field(default=Call(), repr=False, kw_only=True)

    @property
    def data_seed(self) -> int:
        """The seed of `build_data`."""
        return self.seed if self.data.seed is None else self.data.seed


def called(config: Config, **changes: Any) -> Config:
    """The config with these fields of its `Call` replaced."""
    return replace(config, _call=replace(config._call, **changes))
