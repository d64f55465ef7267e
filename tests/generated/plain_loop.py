"""The same training in plain PyTorch. Of the product it takes only the batches, and the seeds of random draws."""

import math

import torch

from accel_train import Progress
from accel_train.base.seeding import derive_key, seed_generators
from generated.habits import SEEN

OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD, "rmsprop": torch.optim.RMSprop}


def rate_factor(optim, step, steps):
    if step < optim.warmup:
        return (step + 1) / optim.warmup
    if optim.schedule == "cosine":
        done = (step - optim.warmup) / (steps - optim.warmup)
        return optim.final + (1 - optim.final) * (1 + math.cos(math.pi * done)) / 2
    if optim.schedule == "step":
        return optim.gamma ** (step // optim.step_size)
    return optim.gamma ** sum(step >= milestone for milestone in optim.milestones)


def by_flags(optimizer, config):
    for group in optimizer.param_groups:
        group["lr"] *= group.get("lr_scale", 1)
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(config.optim, step, config.steps))


def has(task, method):
    return any(method in vars(cls) for cls in type(task).__mro__ if cls.__module__.startswith("generated"))


def train_plainly(task, config, micro_batches):
    """Returns the weights that the run should export."""
    optim = config.optim

    def seed(*key):
        seed_generators(derive_key(config.seed, None, *key), torch.device("cpu"))
        return torch.initial_seed()

    task.build_data()
    torch.manual_seed(config.seed)
    model = task.build_model()
    frozen = [parameter for name in config.freeze for parameter in model.get_submodule(name).parameters()]
    task.helper_models = {name: each.eval().requires_grad_(False) for name, each in task.build_helpers().items()}
    if has(task, "build_optimizer"):
        optimizers = built if isinstance(built := task.build_optimizer(model), list) else [built]
    else:
        optimizers = [
            OPTIMIZERS[optim.name](model.parameters(), optim.lr, weight_decay=optim.weight_decay, **optim.options)
        ]
    schedulers = [task.build_scheduler(each, config.steps) or by_flags(each, config) for each in optimizers]

    def compute_gradients():
        model.zero_grad()
        batches = [SEEN[seed("use", step, number)] for number in range(micro_batches)]
        counts = [task.counts(batch) for batch in batches]
        loss, embedded = 0, []
        for number, batch in enumerate(batches):
            seed("use", step, number)
            batch = task.augment_batch({name: value.clone() for name, value in batch.items()}, progress)
            embedded += [task.embed(model, batch, progress)] if has(task, "embed") else []
            for term, mean in task.losses(model, batch, progress).items():
                sizes = [int(own.get(term, len(each["x"]))) for own, each in zip(counts, batches, strict=True)]
                if sizes[number]:
                    loss += config.loss_weights.get(term, 1) * mean * sizes[number] / sum(sizes)
        if embedded:
            joined = {name: torch.cat([each[name] for each in embedded]) for name in embedded[0]}
            loss += sum(task.batch_losses(model, joined, progress).values())
        loss.backward()
        if optim.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip)
        for name, most in optim.clip_modules.items():
            torch.nn.utils.clip_grad_norm_(model.get_submodule(name).parameters(), most)
        return loss

    averages, updates = {}, 0
    for step in range(config.steps):
        progress, before = Progress(step, step / config.steps), list(model.parameters())
        with torch.no_grad():
            task.before_step(model, progress)
        for parameter in frozen:
            parameter.requires_grad_(False)
        now = dict(zip(before, model.parameters(), strict=True))
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"][:] = [now[parameter] for parameter in group["params"]]
        averages |= {p: p.detach().clone() for p in model.parameters() if p.requires_grad and p not in averages}
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if name in model.state_dict()}
        state = task.state_dict()
        if compute_gradients().isfinite():
            seed("optimizer", step)
            for optimizer in optimizers:
                optimizer.step(compute_gradients) if hasattr(optimizer, "base_optimizer") else optimizer.step()
            with torch.no_grad():
                task.after_step(model, progress)
                for parameter, average in averages.items():
                    average.lerp_(parameter, 1 - min(config.ema_decay or 0, (1 + updates) / (10 + updates)))
            updates += 1
        else:
            task.load_state_dict(state)
            for name, buffer in buffers.items():
                model.get_buffer(name).data = buffer
        if step + 1 == config.steps:
            break
        for scheduler in schedulers:
            scheduler.step_update(step + 1) if hasattr(scheduler, "step_update") else scheduler.step()
    for optimizer in optimizers:
        getattr(optimizer, "eval", lambda: None)()
    weights = model.state_dict(keep_vars=True)
    return {
        name: (averages.get(tensor, tensor) if config.ema_decay else tensor).detach()
        for name, tensor in weights.items()
    }
