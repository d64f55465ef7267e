from accel_train.recipes.text.task import LanguageModel

__all__ = ["LanguageModel"]
