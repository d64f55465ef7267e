"""Habits of research code, as mixins of one tiny task. Each calls `super()`, so that any of them go together."""

import copy
from dataclasses import dataclass

import torch
from accelerate.utils import reduce
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR

import accel_train
from generated import parts
from generated.choices import Choice
from generated.parts import WIDTH, Points

HABITS = []
SEEN = {}
"""Each micro-batch as it was loaded, by the seed that it is used with. The plain loop trains on these."""


def habit(**fields):
    def register(cls):
        HABITS.append(Choice(cls.__name__, is_habit=True, **fields))
        return cls

    return register


@dataclass
class Base(accel_train.Task):
    def training_data(self):
        return {"train": Points(28, 0)}

    def build_data(self):
        return accel_train.Data(val=Points(7, 1), test=Points(3, 2), **self.training_data())

    def layers(self):
        return []

    def build_model(self):
        return parts.Net(self.layers())

    def augment_batch(self, batch, progress):
        SEEN[torch.initial_seed()] = {name: value.clone() for name, value in batch.items()}
        return batch

    def errors(self, model, batch):
        return (model(batch["x"]) - batch["y"]).square()

    def losses(self, model, batch, progress):
        errors = self.errors(model, batch)
        return {"mse": errors.mean(), "soft": 0.1 * (errors + 1).sqrt().mean()}

    def predict_outputs(self, model, batch):
        return {"y": model(batch["x"])}


def with_layer(name, make, **fields):
    def layers(self):
        return [*super(cls, self).layers(), make()]

    cls = globals()[name] = habit(**fields)(type(name, (), {"layers": layers, "__module__": __name__}))


with_layer("Dropout", lambda: nn.Dropout(0.2), tags="random")
with_layer("PythonNoise", parts.Jitter, tags="random")
with_layer("BatchNorm", lambda: nn.BatchNorm1d(WIDTH, eps=0.1), tags="coupled stateful batch-norm")
with_layer("RunningBuffer", parts.RunningCentre, tags="coupled stateful")
with_layer("AssignedBuffer", parts.AssignedCentre, tags="coupled stateful")
with_layer("GrowingQueue", parts.Queue, tags="coupled stateful recompiles")
with_layer("TiedWeights", parts.Tied)
with_layer("ScalarParameter", parts.Scale, refused="shard", weight=0.5)
with_layer(
    "SpectralNorm",
    lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)), nn.Tanh()),
    tags="coupled stateful",
    senseless="MetaDevice",
)


@habit(tags="coupled stateful")
class RareBuffer:
    def layers(self):
        return [*super().layers(), parts.RareCentre()]

    def losses(self, model, batch, progress):
        model.layer(parts.RareCentre).is_due = progress.step % 10 == 9
        return super().losses(model, batch, progress)


@habit(tags="recompiles")
class GrowingCache:
    def layers(self):
        return [*super().layers(), parts.Angles()]

    def losses(self, model, batch, progress):
        model.layer(parts.Angles).length = 2 + progress.step // 3
        terms = super().losses(model, batch, progress)
        model.layer(parts.Angles).length = 2
        return terms


@habit(senseless="all-used", tags="unused")
class UnusedBranch:
    def layers(self):
        return [*super().layers(), parts.Branches()]

    def losses(self, model, batch, progress):
        model.layer(parts.Branches).chosen = progress.step % 2
        return super().losses(model, batch, progress)


@habit()
class ForwardHook:
    def build_model(self):
        model = super().build_model()
        model.blocks[1][0].register_forward_hook(lambda module, inputs, output: 0.5 * output)
        model.blocks[1].register_forward_pre_hook(lambda module, inputs: (inputs[0] + 0.1,))
        return model


@habit(refused="shard", weight=0.7)
class GradientHook:
    def build_model(self):
        model = super().build_model()
        model.blocks[1][0].weight.register_hook(lambda gradient: gradient.triu())
        return model


@habit(senseless="ExistingModel")
class LateHook:
    hooked = None

    def before_step(self, model, progress):
        super().before_step(model, progress)
        if progress.step >= 3 and self.hooked is not model:
            self.hooked = model
            model.blocks[1][1].register_forward_hook(
                lambda module, inputs, output: 0.7 * output if module.training else None
            )


@habit(senseless="MetaDevice")  # frozen there, it would be taken for lost pretrained weights
class Thawing:
    def build_model(self):
        model = super().build_model()
        model.blocks[0].requires_grad_(False)
        return model

    def before_step(self, model, progress):
        super().before_step(model, progress)
        if progress.step == 4:
            model.blocks[0].requires_grad_(True)


@habit(senseless="frozen-head")
class FreezingInTurn:
    def before_step(self, model, progress):
        super().before_step(model, progress)
        if progress.step in (2, 5, 8):
            model.head.requires_grad_(progress.step == 5)


@habit(tags="random")
class SwitchedMode:
    def layers(self):
        return [*super().layers(), nn.AlphaDropout(0.1)]

    def before_step(self, model, progress):
        super().before_step(model, progress)
        if progress.step == 3:
            model.layer(nn.AlphaDropout).eval()


@habit(slot="growth", tags="recompiles", refused="shard", senseless="lbfgs")
class Growth:
    def layers(self):
        return [*super().layers(), parts.Bumps()]

    def before_step(self, model, progress):
        super().before_step(model, progress)
        if progress.step in (3, 7):
            bumps = model.layer(parts.Bumps)
            bumps.rows = nn.Parameter(torch.cat([bumps.rows, 0.3 * bumps.rows[:1].flip(1)]))


@habit(slot="growth", tags="own recompiles", refused="shard lbfgs adafactor Lookahead OptimizerWithModes", weight=0.3)
class GrowthByRows:
    def layers(self):
        return [*super().layers(), parts.Bumps()]

    def before_step(self, model, progress):
        super().before_step(model, progress)
        if progress.step in (3, 7):
            bumps = model.layer(parts.Bumps)
            is_kept = torch.arange(len(bumps.rows), device=bumps.rows.device) != 1
            bumps.rows = accel_train.with_rows(bumps.rows, is_kept, added=0.3 * bumps.rows[:2].flip(1))


@habit(tags="own", senseless="MetaDevice")
class Statistics:
    def build_model(self):
        model = super().build_model()
        model.pull = accel_train.Statistic(2)
        model.register_buffer("emphasis", torch.ones(2))
        return model

    def errors(self, model, batch):
        errors = super().errors(model, batch)
        model.pull.add(errors.sum(0))
        return errors * model.emphasis

    def before_step(self, model, progress):
        super().before_step(model, progress)
        if progress.step % 4 == 3:
            model.emphasis.copy_(1 + model.pull.total / (1 + model.pull.total.sum()))
            model.pull.reset()


@habit(tags="own", refused="shard", weight=0.5)
class BoundedEmbedding:
    """Its forward pass rescales the rows that it looks up."""

    def build_model(self):
        model = super().build_model()
        model.table = nn.Embedding(16, 2, max_norm=0.3, sparse=True)
        return model

    def errors(self, model, batch):
        rows = (8 + 3 * batch["y"][:, 1]).long().clamp(0, 15)
        return super().errors(model, batch | {"y": batch["y"] + model.table(rows).clone()})


@habit(tags="own")
class CountOverProcesses:
    """As in DETR."""

    def errors(self, model, batch):
        return super().errors(model, batch) / reduce(torch.ones((), device=batch["x"].device), "mean")


@habit()
class Clamping:
    def after_step(self, model, progress):
        super().after_step(model, progress)
        model.blocks[1][0].weight.clamp_(-0.35, 0.35)


@habit(senseless="MetaDevice")
class MomentumTeacher:
    def build_model(self):
        model = super().build_model()
        model.teacher = copy.deepcopy(model.head).requires_grad_(False)
        return model

    def losses(self, model, batch, progress):
        wide = batch["x"].repeat(1, 2)[:, :WIDTH]
        return super().losses(model, batch, progress) | {
            "taught": (model.head(wide) - model.teacher(wide)).square().mean()
        }

    def after_step(self, model, progress):
        super().after_step(model, progress)
        for own, students in zip(model.teacher.parameters(), model.head.parameters(), strict=True):
            own.lerp_(students, 0.2)


@habit(tags="own")
class Helper:
    def build_helpers(self):
        return {**super().build_helpers(), "helper": nn.Linear(4, 2)}

    def errors(self, model, batch):
        return super().errors(model, batch | {"y": batch["y"] + self.helper_models["helper"](batch["x"]).float()})


@habit(senseless="MetaDevice")
class ReferenceCopy:
    """As in DPO."""

    def build_model(self):
        self.policy = super().build_model()
        return self.policy

    def build_helpers(self):
        return {**super().build_helpers(), "reference": copy.deepcopy(self.policy.blocks[0])}

    def losses(self, model, batch, progress):
        drift = model.blocks[0](batch["x"]) - self.helper_models["reference"](batch["x"])
        return super().losses(model, batch, progress) | {"drift": 5 * drift.float().square().mean()}


@habit(refused="exact-sum")
class BatchLosses:
    def embed(self, model, batch, progress):
        return {"found": model.blocks[0](batch["x"]).float()[:, :2], "wanted": batch["y"]}

    def batch_losses(self, model, embeddings, progress):
        logits = embeddings["found"] @ embeddings["wanted"].T
        return {"match": nn.functional.cross_entropy(logits, torch.arange(len(logits), device=logits.device))}


@habit(tags="recompiles", refused="shard")
class Masks:
    """Some micro-batches have no valid value."""

    def counts(self, batch):
        return {"mse": (batch["y"] > 0.3).sum()}

    def losses(self, model, batch, progress):
        terms = super().losses(model, batch, progress)
        return terms | {
            "mse": (model.head(batch["x"].repeat(1, 2)[:, :WIDTH]) - batch["y"]).square()[batch["y"] > 0.3].mean()
        }


@habit()
class LateTerm:
    def losses(self, model, batch, progress):
        late = {"late": model.blocks[0](batch["x"]).float().square().mean()} if progress.step >= 4 else {}
        return super().losses(model, batch, progress) | late


@habit()
class SkippedStep:
    def errors(self, model, batch):
        return super().errors(model, batch) * batch.get("poison", 1)

    def augment_batch(self, batch, progress):
        return super().augment_batch(batch, progress) | ({"poison": float("nan")} if progress.step == 5 else {})


@habit(tags="random")
class Augmenting:
    def augment_batch(self, batch, progress):
        batch = super().augment_batch(batch, progress)
        batch["x"] += 0.1 * torch.randn_like(batch["x"])
        return batch


@habit(slot="state", tags="recompiles")
class TaskState:
    emphasis = 1.0

    def errors(self, model, batch):
        return super().errors(model, batch) * self.emphasis

    def after_step(self, model, progress):
        super().after_step(model, progress)
        self.emphasis *= 0.9

    def state_dict(self):
        return {"emphasis": self.emphasis}

    def load_state_dict(self, state):
        self.emphasis = state["emphasis"]


@habit(slot="state", tags="coupled stateful recompiles")
class TaskStateOfLosses:
    level = 1.0

    def losses(self, model, batch, progress):
        terms = super().losses(model, batch, progress)
        level = self.level
        if model.training:
            self.level = 0.8 * level + 0.2 * float(batch["y"].square().mean())
        return terms | {"soft": terms["soft"] / level}

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


@habit()
class OwnEvaluation:
    def metrics(self, model, batch):
        return {"loss": (model(batch["x"]) - batch["y"]).square().mean(1)}

    def summarize(self, values):
        return {"loss": values["loss"].mean(), "worst": values["loss"].max()}

    def model_metrics(self, model):
        return {"at_zero": model(torch.zeros(1, 4, device=model.head.bias.device)).sum()}

    def visualize(self, model, batch):
        return {"outputs": accel_train.Text(f"{len(model(batch['x'] + torch.randn_like(batch['x'])))} outputs")}

    def export_files(self, model, folder):
        (folder / "bias.txt").write_text(str(model.head.bias.tolist()))


@habit()
class OwnCollation:
    def collate_samples(self, samples):
        return {name: torch.stack([sample[name] for sample in samples]) for name in ("x", "y")}

    def default_settings(self):
        return {"log": {"every": 5}}


@habit(slot="origin", tags="own")
class MetaDevice:
    def build_model(self):
        with torch.device("meta"):
            return super().build_model()


@habit(slot="origin", refused="shard")
class ExistingModel:
    """Made once, as in a notebook, and shared by all copies of the task."""

    def __post_init__(self):
        self.made = []

    def build_model(self):
        if not self.made:
            torch.manual_seed(1)
            self.made.append(super().build_model())
        self.policy = self.made[0]
        return self.policy


def with_data(name, make, **fields):
    namespace = {"training_data": lambda self: make(), "__module__": __name__}
    globals()[name] = habit(slot="data", **fields)(type(name, (), namespace))


with_data("RedrawnSet", lambda: {"train": parts.RedrawnPoints(28, 0)})
with_data("NoisySet", lambda: {"train": parts.NoisyPoints(28, 0)})
with_data("BatchedSet", lambda: {"train": parts.BatchedPoints(28, 0)})
with_data("Mixture", lambda: {"train": {"a": Points(20, 0), "b": Points(9, 3)}})
with_data("SampleWeights", lambda: {"train": Points(28, 0), "sample_weights": 1 + torch.arange(28.0) % 3})
with_data(
    "BatchSampler",
    lambda: {"train": Points(28, 0), "batch_sampler": parts.UnevenLists()},
    tags="recompiles",
    refused="auto subset",
)
with_data("Stream", lambda: {"train": parts.PointStream(Points(28, 0))})
with_data(
    "ShardedStream",
    lambda: {"train": parts.ShardedPointStream(Points(48, 0))},
    tags="coupled shards",
    senseless="workers",
    refused="exact-sum",
)
with_data(
    "SplittingStream",
    lambda: {"train": parts.SplittingPointStream(Points(48, 0)), "splits_itself": True},
    tags="coupled shards",
    senseless="workers",
    refused="exact-sum",
)
with_data("PlacedStream", lambda: {"train": parts.PlacedPointStream(Points(28, 0))})
with_data("BufferedStream", lambda: {"train": parts.PlacedPointStream(Points(28, 0), is_shuffled=True)})


@habit(slot="data")
class Rollouts:
    """Fills its training set anew before each step."""

    def training_data(self):
        self.rollouts = Points(28, 0)
        self.states = self.rollouts.x.clone()
        return {"train": self.rollouts}

    def before_step(self, model, progress):
        super().before_step(model, progress)
        self.rollouts.x.copy_(self.states * (1 + 0.1 * progress.step))


def with_optimizer(name, make, tags="", **fields):
    namespace = {"build_optimizer": lambda self, model: make(model), "__module__": __name__}
    globals()[name] = habit(slot="optimizer", tags=f"own-optimizer {tags}", **fields)(type(name, (), namespace))


def body_of(model):
    return [parameter for name, parameter in model.named_parameters() if not name.startswith("head")]


with_optimizer(
    "OwnGroups",
    lambda model: torch.optim.Adam([{"params": body_of(model)}, {"params": model.head.parameters(), "lr": 0.02}], 0.01),
)
with_optimizer(
    "LayerDecay",
    lambda model: torch.optim.Adam(
        [{"params": body_of(model), "lr_scale": 0.3}, {"params": model.head.parameters()}], 0.01
    ),
)
with_optimizer(
    "TwoOptimizers",
    lambda model: [
        torch.optim.RMSprop(body_of(model), 0.003, eps=1e-4),
        torch.optim.SGD(model.head.parameters(), 0.05, 0.9),
    ],
)
with_optimizer("Lookahead", lambda model: parts.Lookahead(torch.optim.Adam(model.parameters(), 0.01)))
with_optimizer(
    "SharpnessAware", lambda model: parts.SharpnessAware(model.parameters(), lr=0.03, momentum=0.9), "closure"
)
with_optimizer("MasterCopies", lambda model: parts.MasterCopies(model.parameters()), senseless="growth shard")
with_optimizer("NoisyOptimizer", lambda model: parts.Langevin(model.parameters(), 0.03, 0.9))
with_optimizer("OptimizerWithModes", lambda model: parts.Averaging(model.parameters(), lr=0.03, momentum=0.9))


def with_scheduler(name, make, **fields):
    namespace = {"build_scheduler": lambda self, optimizer, steps: make(optimizer, steps), "__module__": __name__}
    globals()[name] = habit(slot="rate", **fields)(type(name, (), namespace))


def warm_up(optimizer):
    return schedulers.LinearLR(optimizer, 0.1, total_iters=4)


def decay_to(last, optimizer, steps):
    first = optimizer.param_groups[0]["lr"]
    return schedulers.LambdaLR(optimizer, lambda step: (last / first) ** (step / steps))


def chained(optimizer):
    return schedulers.ChainedScheduler([warm_up(optimizer), schedulers.ExponentialLR(optimizer, 0.9)])


with_scheduler("StepLR", lambda o, n: schedulers.StepLR(o, 4, 0.5))
with_scheduler("MultiStepLR", lambda o, n: schedulers.MultiStepLR(o, [3, 8], 0.5))
with_scheduler("ConstantLR", lambda o, n: schedulers.ConstantLR(o, 0.25, 4))
with_scheduler("LinearLR", lambda o, n: warm_up(o))
with_scheduler("ExponentialLR", lambda o, n: schedulers.ExponentialLR(o, 0.9))
with_scheduler("PolynomialLR", lambda o, n: schedulers.PolynomialLR(o, n, 2))
with_scheduler("CosineAnnealingLR", lambda o, n: schedulers.CosineAnnealingLR(o, n))
with_scheduler("WarmRestarts", lambda o, n: schedulers.CosineAnnealingWarmRestarts(o, 3, 2))
with_scheduler("CyclicLR", lambda o, n: schedulers.CyclicLR(o, 0.002, 0.02, 3, cycle_momentum=False))
with_scheduler(
    "OneCycleLR",
    lambda o, n: schedulers.OneCycleLR(o, 0.02, n, cycle_momentum=bool({"momentum", "betas"} & o.defaults.keys())),
)
with_scheduler("LambdaLR", lambda o, n: schedulers.LambdaLR(o, lambda step: min(1, (step + 1) / 4)))
with_scheduler("RateReadingLR", lambda o, n: decay_to(1e-3, o, n))
with_scheduler("MultiplicativeLR", lambda o, n: schedulers.MultiplicativeLR(o, lambda step: 0.9))
with_scheduler("AveragingLR", lambda o, n: SWALR(o, 0.002, 5))
with_scheduler("ToldTheTime", lambda o, n: parts.ToldTheTime(o))
with_scheduler("ChainedLR", lambda o, n: chained(o))
with_scheduler(
    "SequentialLR", lambda o, n: schedulers.SequentialLR(o, [warm_up(o), schedulers.CosineAnnealingLR(o, n)], [4])
)
with_scheduler(
    "NestedLR",
    lambda o, n: schedulers.ChainedScheduler(
        [schedulers.SequentialLR(o, [warm_up(o), schedulers.StepLR(o, 3, 0.7)], [4]), schedulers.ExponentialLR(o, 0.95)]
    ),
)
with_scheduler(
    "PlateauLR",
    lambda o, n: schedulers.ReduceLROnPlateau(o, factor=0.5, patience=0, threshold=0.5),
    tags="own",
    needs="best",
)
