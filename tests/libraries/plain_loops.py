"""For each example, the plain PyTorch loop that its library's own docs teach.

Each gets the task (for its data and its bare model), and the batches in the order that the run saw them, with torch's
generator set as it was then. It returns the model to export and its validation metrics.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

STEPS = 8


def whole(dataset, collate=None):
    return next(iter(DataLoader(dataset, len(dataset), collate_fn=collate)))


def update(loss, optimizers, schedulers=(), clipped=None):
    loss.backward()
    if clipped is not None:
        nn.utils.clip_grad_norm_(clipped.parameters(), 1.0)
    for stepper in (*optimizers, *schedulers):
        stepper.step()
    for optimizer in optimizers:
        optimizer.zero_grad()


def backbone(task, model, data, batches):
    from transformers import get_linear_schedule_with_warmup

    groups = [{"params": model.backbone.parameters(), "lr": 5e-5}, {"params": model.head.parameters()}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, weight_decay=0.01)
    scheduler = get_linear_schedule_with_warmup(optimizer, STEPS // 4, STEPS)
    model.train()
    for tokens, labels in batches:
        update(F.cross_entropy(model(tokens), labels), [optimizer], [scheduler], clipped=model)
    tokens, labels = whole(data.val, task.collate_samples)
    logits = model.eval()(tokens)
    return {"val/loss": F.cross_entropy(logits, labels), "val/accuracy": (logits.argmax(1) == labels).float().mean()}


def seq2seq(task, model, data, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    model.train()
    for batch in batches:
        update(model(**batch).loss, [optimizer])
    return {"val/loss": model.eval()(**whole(data.val, task.collator)).loss}


def lora(task, model, data, batches):
    from transformers import get_linear_schedule_with_warmup

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    model.train()
    for batch in batches:
        update(model(input_ids=batch, labels=batch).loss, [optimizer], [scheduler], clipped=model)
    return {"val/loss": model.eval()(input_ids=data.val, labels=data.val).loss}


def diffusion(task, model, data, batches):
    from diffusers import DDPMScheduler
    from diffusers.optimization import get_cosine_schedule_with_warmup
    from diffusers.training_utils import EMAModel

    noise_scheduler, ema = DDPMScheduler(num_train_timesteps=1000), EMAModel(model.parameters(), decay=0.999)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0)
    scheduler = get_cosine_schedule_with_warmup(optimizer, STEPS // 4, STEPS)
    for images in batches:
        noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
        predicted = model(noise_scheduler.add_noise(images, noise, times), times, return_dict=False)[0]
        update(loss := F.mse_loss(predicted, noise), [optimizer], [scheduler], clipped=model)
        ema.step(model.parameters())
    ema.copy_to(model.parameters())
    return {"train/mse": loss}


def classify(model, batches, optimizers, schedulers=(), before=None, after=None):
    for step, (points, labels) in enumerate(batches, 1):
        if before:
            before()
        update(F.cross_entropy(model(points), labels), optimizers, schedulers)
        if after:
            after(step)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0)


def validation_loss(model, data):
    points, labels = whole(data.val)
    return {"val/loss": F.cross_entropy(model.eval()(points), labels)}


def metric_objects(task, model, data, batches):
    from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

    classify(model, batches, [adamw(model)])
    scores = {"val/f1": MulticlassF1Score(3), "val/auroc": MulticlassAUROC(3)}
    for points, labels in DataLoader(data.val, 5):
        for score in scores.values():
            score.update(model(points).softmax(1), labels)
    return {name: score.compute() for name, score in scores.items()} | {"val/samples": len(data.val)}


def schedule_free(task, model, data, batches):
    from schedulefree import AdamWScheduleFree

    optimizer = AdamWScheduleFree(model.parameters(), lr=0.03, warmup_steps=3)
    optimizer.train()
    classify(model, batches, [optimizer])
    optimizer.eval()
    return validation_loss(model, data)


def per_optimizer(task, model, data, batches):
    first, second = torch.optim.AdamW(model[0].parameters()), torch.optim.SGD(model[2].parameters(), 0.1, 0.9)
    stages = [
        lr_scheduler.LinearLR(second, 0.1, total_iters=2),
        lr_scheduler.CosineAnnealingWarmRestarts(second, STEPS // 3),
    ]
    schedulers = [lr_scheduler.OneCycleLR(first, 0.03, STEPS), lr_scheduler.SequentialLR(second, stages, [2])]
    classify(model, batches, [first, second], schedulers)
    return validation_loss(model, data)


def on_plateau(task, model, data, batches):
    optimizer = adamw(model)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.05)

    def validate(step):
        if step % 2 == 0 and step < STEPS:
            scheduler.step(validation_loss(model, data)["val/loss"].item())

    classify(model, batches, [optimizer], after=validate)
    assert optimizer.param_groups[0]["lr"] < 1e-2
    return validation_loss(model, data) | {"train/lr": optimizer.param_groups[0]["lr"]}


def lbfgs(task, model, data, batches):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = sum(task.losses(model, data.train, None).values())
        loss.backward()
        return loss

    for _ in range(STEPS):
        optimizer.step(closure)
    return {"val/error": (model(data.val) - data.val.sin()).abs().mean()}


def quantisation(task, model, data, batches):
    from torch.ao import quantization

    def calibrate():
        model.apply(quantization.enable_observer)
        with torch.no_grad():
            model(data.train.tensors[0][:64])
        model.apply(quantization.disable_observer)

    classify(model, batches, [adamw(model)], before=None if task.observe_every_batch else calibrate)
    # Observers ignore eval(), so with them on, validation would move the ranges.
    return {} if task.observe_every_batch else validation_loss(model, data)


def clip(task, model, data, batches):
    def loss_of(images, texts):
        logits = model.logit_scale.exp() * F.normalize(model.image(images)) @ F.normalize(model.text(texts)).T
        return (
            F.cross_entropy(logits, torch.arange(len(logits))) + F.cross_entropy(logits.T, torch.arange(len(logits)))
        ) / 2

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)
    for batch in batches:
        update(loss_of(*batch), [optimizer])
        with torch.no_grad():
            model.logit_scale.clamp_(0, math.log(100))
    model.eval()
    return {"val/loss": sum(loss_of(*batch) * len(batch[0]) for batch in DataLoader(data.val, 32)) / len(data.val)}


def dino(task, model, data, batches):
    optimizer = torch.optim.AdamW(model.student.parameters(), lr=3e-3, weight_decay=0)
    for points in batches:
        views = points[:, None] + 0.3 * torch.randn(len(points), 2, 8)
        student, teacher = model.student(views), model.teacher(views)
        targets = F.softmax((teacher - model.centre) / 0.04, dim=-1)
        loss = sum(F.cross_entropy(student[:, view] / 0.1, targets[:, 1 - view]) for view in (0, 1)) / 2
        model.centre = 0.9 * model.centre + 0.1 * teacher.flatten(0, 1).mean(0)
        update(loss, [optimizer])
        for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            slow.data.mul_(0.9).add_(0.1 * fast.data)
    return {"train/distillation": loss}


def wgan(task, model, data, batches):
    generator, critic = model.generator, model.critic
    of_generator, of_critic = (torch.optim.Adam(net.parameters(), 2e-3, (0.5, 0.9)) for net in (generator, critic))
    for step, real in enumerate(batches):
        fake = generator(torch.randn(len(real), 4))
        if step % 4 == 3:
            of_generator.zero_grad()
            update(loss := -critic(fake).mean(), [of_generator])
            continue
        fake, share = fake.detach(), torch.rand(len(real), 1)
        between = ((1 - share) * real + share * fake).requires_grad_()
        [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        of_critic.zero_grad()
        update(critic(fake).mean() - critic(real).mean() + 10 * ((slope.norm(dim=1) - 1) ** 2).mean(), [of_critic])
    return {"train/generator": loss}


def image_budget(task, model, data, batches):
    """It takes nothing from the run: the sampler's order is its own."""

    def epochs():
        for epoch in range(STEPS):
            data.batch_sampler.set_epoch(epoch)
            yield from DataLoader(data.train, batch_sampler=data.batch_sampler)

    def errors(batch):
        found = model(batch["images"].flatten(0, 1)).mean((1, 2, 3)).view_as(batch["brightness"])
        return (found - batch["brightness"]).square().mean(1)

    optimizer, loader = adamw(model), epochs()
    for _ in range(STEPS):
        update(torch.cat([errors(next(loader)), errors(next(loader))]).mean(), [optimizer])
    return {"val/mse": errors(whole(data.val)).mean()}
