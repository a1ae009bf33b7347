"""The settings: one validated model, read from keywords, `KERNELEXEC_*` and a TOML file."""

from kernelexec.config.loading import ENV_PREFIX, load_settings
from kernelexec.config.settings import Settings

__all__ = ["ENV_PREFIX", "Settings", "load_settings"]
