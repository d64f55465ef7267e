from accel_train.recipes.multiview.task import Multiview

__all__ = ["Multiview"]
