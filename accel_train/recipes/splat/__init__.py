from accel_train.recipes.splat.task import Splat

__all__ = ["Splat"]
