"""The settings: typed, frozen and strict. docs/settings.md describes each.

The defaults here are neutral and must not change, because they fill in keys that older checkpoints lack.
The tuned ones are in configs/default.yaml.
"""

from pipeline.config.data import AugmentConfig, DataConfig
from pipeline.config.model import ModelConfig, Normalization
from pipeline.config.run import (
    SETTING_EFFECTS,
    STAGE_INDICES,
    Config,
    FinderConfig,
    ResolvedConfig,
    StageConfig,
    filter_keys_by_scope,
    nest_settings,
)
from pipeline.config.section import ConfigScope

__all__ = [
    "SETTING_EFFECTS",
    "STAGE_INDICES",
    "AugmentConfig",
    "Config",
    "ConfigScope",
    "DataConfig",
    "FinderConfig",
    "ModelConfig",
    "Normalization",
    "ResolvedConfig",
    "StageConfig",
    "filter_keys_by_scope",
    "nest_settings",
]
