from accel_train.recipes.surface.task import Surface

__all__ = ["Surface"]
