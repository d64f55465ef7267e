"""An Optuna study that prunes on each validation: python sweep.py"""

from pathlib import Path

import optuna
from blobs import Blobs

import accel_train


def objective(trial, folder=Path("runs/sweep")):
    task = Blobs(width=trial.suggest_int("width", 4, 32))
    settings = {"steps": 40, "optim": {"lr": trial.suggest_float("lr", 1e-4, 0.3, log=True)}, "eval": {"every": 10}}
    settings |= {"out": folder / str(trial.number), "log": {"level": "warning"}}
    for validation in accel_train.validations(task, accel_train.configure(task, **settings)):
        trial.report(validation.metrics["val/loss"], validation.step)
        if trial.should_prune():
            raise optuna.TrialPruned  # leaving the loop saves and stops the run
    return accel_train.fit(task, **settings)["val/loss"]  # it is finished, so this only reads its results


def make_study():
    return optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=optuna.pruners.MedianPruner(2))


if __name__ == "__main__":
    study = make_study()
    study.optimize(objective, n_trials=10)
    print(study.best_params)
