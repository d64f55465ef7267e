from accel_train.recipes.motion.task import Motion

__all__ = ["Motion"]
