from accel_train.recipes.sdf.task import Sdf

__all__ = ["Sdf"]
