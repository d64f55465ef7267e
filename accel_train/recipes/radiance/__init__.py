from accel_train.recipes.radiance.task import Radiance

__all__ = ["Radiance"]
