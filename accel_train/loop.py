"""The training loop. Copy this file and change it: it imports only public names.

A run is a function of its config. What step n reads, draws and uses as its rate is computed from (config, n), so a
killed run ends on the same weights, and so does one that is split over more processes. Two rules keep it so:

- State that a later step depends on lives in the model, the optimizer or the task's `state_dict`.
- Every process reaches each line marked "collective", in the same order.
"""

import math
from collections.abc import Generator

from accel_train import Config, Step, Task
from accel_train.parts import (
    Ballot,
    Checkpoints,
    Ema,
    Evaluator,
    GradientAnalysis,
    ModelChanges,
    Optimizers,
    Reporter,
    StepGuard,
    build_model,
    finish,
    open_run,
    to_device,
    weigh_terms,
    wrap_objective,
)


def train(task: Task, config: Config) -> Generator[Step, None, None]:
    """Train, or go on from the newest checkpoint in `config.out`. Yields after each optimizer step."""
    # Starts the Accelerator, locks the folder, builds the data and finds the checkpoint.
    with open_run(task, config) as run:
        if run.is_finished:
            return
        accelerator, state = run.accelerator, run.state

        # Accelerate prepares the model and the optimizer only: a prepared loader would reshuffle on resume,
        # and a prepared scheduler would step once per process.
        model = build_model(run)
        objective = wrap_objective(run, model)  # the task's losses as one module, under autocast and DDP
        optimizers = Optimizers(run, model)
        optimizer = accelerator.prepare(optimizers)
        ema = Ema(run, model)

        reporter = Reporter(run, model, optimizers)
        checkpoints = Checkpoints(run, model, optimizers, ema, reporter)
        checkpoints.restore()  # accelerator.load_state, and what Accelerate does not know of
        evaluator = Evaluator(run, model, ema, reporter)
        changes, guard, analysis = ModelChanges(run, model), StepGuard(run, model), GradientAnalysis(run, model)
        ballot = Ballot(run, reporter)

        evaluator.settle()  # --eval.at-start, or an evaluation that a signal cut short
        for micro_batches in run.batches_until_done():
            progress = run.progress

            # The task may grow or prune its model. A replaced parameter would silently drop out of DDP.
            if changes.before_step(progress):
                objective = wrap_objective(run, model)  # collective
                optimizers.follow_model()
                ema.follow_model()
            optimizers.set_schedules(progress)

            # Each micro-batch's means are weighed by its share of the global batch's counts.
            weighings = weigh_terms(run, micro_batches, progress)  # collective
            reporter.log_gradients(analysis.measure(micro_batches, weighings, progress))  # collective

            # Forward and backward.
            guard.begin()
            for micro, weighing in zip(micro_batches, weighings, strict=True):
                run.seed("use", progress.step, micro.number)  # by its place in the global batch, not by process
                batch = task.augment_batch(to_device(micro.batch, accelerator.device), progress)
                with accelerator.accumulate(objective):  # gradients are reduced in the last micro-batch only
                    with reporter.section("forward"):
                        loss, terms = objective(batch, progress, weighing)
                    with reporter.section("backward"):
                        accelerator.backward(loss)  # collective; scales the loss under fp16
                guard.add(micro, weighing, terms)

            # Clip and step. If anything is NaN or infinite on any process, all of them skip.
            with reporter.section("optimizer"):
                norm = accelerator.clip_grad_norm_(optimizers.parameters, config.optim.clip or math.inf)  # unscales
                outcome = guard.judge(objective, norm, optimizers.clip_modules())  # the one wait for the device
                if outcome.is_finite and outcome.has_gradients:
                    optimizer.step()
                    ema.update()
                optimizer.zero_grad()
            state.step += 1
            reporter.add(outcome)

            # The caller's turn. Closing the generator here stops the run as cleanly as asking for it does.
            step = outcome.as_step(run, progress, model)
            try:
                with run.paused():
                    yield step
            except GeneratorExit:
                step.request_stop()

            # Log, evaluate, and only then save, so that a checkpoint holds all that belongs to its step.
            due = ballot.vote(step, checkpoints.has_failed)  # collective, as is all that follows
            if due.log:
                reporter.log_training()
            evaluator.draw_training(batch)
            is_new_best = evaluator.settle()
            if due.save or is_new_best:
                checkpoints.save()  # takes a snapshot, and writes it in the background

        # Saves once more. Then, unless the run was stopped: the test, the final weights and the results.
        finish(run, model, ema, evaluator, checkpoints, reporter)
