"""The settings of a run: their schema, layers, validation and arithmetic."""

from accel_train.config.schema import (
    CheckpointConfig,
    Config,
    CudaConfig,
    DataConfig,
    DistributedConfig,
    EvalConfig,
    LogConfig,
    MediaConfig,
    OptimConfig,
    Schedule,
    TrackConfig,
)

__all__ = [
    "CheckpointConfig",
    "Config",
    "CudaConfig",
    "DataConfig",
    "DistributedConfig",
    "EvalConfig",
    "LogConfig",
    "MediaConfig",
    "OptimConfig",
    "Schedule",
    "TrackConfig",
]
