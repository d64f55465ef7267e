"""Tell a task when its copy of the loop is older than a method that it defines."""

from accel_train.base.hazards import warn_of
from accel_train.context import Run
from accel_train.task import defines

CALLED_THROUGH = {
    "after_step": "changes.after_step(progress)",
    "build_scheduler": "Schedules(run, optimizer)",
    "batch_losses": "embed_ahead(...)",
}


def warn_of_unserved_methods(run: Run) -> None:
    """After the first applied step, by when a loop has called all that it ever will."""
    for method, part in CALLED_THROUGH.items():
        is_called_by_hand = run.names_in_loop is not None and method in run.names_in_loop
        if defines(run.task, method) and method not in run.trace.served and not is_called_by_hand:
            warn_of(
                "loop",
                f"The task defines {method}, which this copy of the loop never calls.",
                f"Add {part} as the package's loop has it, or take a new copy with `accel-train new`.",
            )
