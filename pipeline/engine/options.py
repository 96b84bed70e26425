"""The arguments of an experiment, which are resolved again for every call."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rcnn.config.loader import load_settings
from rcnn.config.schema import Settings
from rcnn.stages.common.errors import RcnnError

if TYPE_CHECKING:
    from rcnn.presets.base import Preset

type PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions:
    """Relative paths, and `rcnn.toml`, are in `directory`: the working directory at construction."""

    data: PathLike | None = None
    preset: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    config: PathLike | None = None
    cache: PathLike = "cache"
    device: str = "auto"
    jobs: int | None = None
    scheduler: PathLike | None = None
    use_project_file: bool = True
    directory: str = field(default_factory=os.getcwd)

    def __post_init__(self) -> None:
        for name in "data", "config", "cache", "scheduler":
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise RcnnError(f"{name} must be a str or a Path, got {type(value).__name__}.")
        if self.jobs is not None:
            if not isinstance(self.jobs, Integral) or self.jobs < 1:
                raise RcnnError(f"jobs must be a positive integer or None, got {self.jobs!r}.")
            object.__setattr__(self, "jobs", int(self.jobs))

    def load_settings(self) -> tuple["Preset", Settings]:
        """Read the settings files, and bind the plugins that are registered now."""
        return load_settings(
            data=self.data,
            preset=self.preset,
            config=self.config,
            overrides=self.settings,
            use_project_file=self.use_project_file,
            directory=self._get_base_directory(),
        )

    def get_cache_directory(self) -> Path:
        return Path(self.directory, os.path.expanduser(self.cache))

    def get_scheduler(self) -> str | None:
        """Return the Dask scheduler's address, or the path of its JSON file."""
        if not self.scheduler:
            return None
        address = os.fspath(self.scheduler)
        is_file = address.lower().endswith(".json")
        return os.path.join(self._get_base_directory(), os.path.expanduser(address)) if is_file else address

    def with_overrides(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with these settings, by normalized key. The key "preset" replaces the preset."""
        settings = {**self.settings, **values}
        preset = settings.pop("preset", self.preset)
        return replace(
            self, data=None if "data.path" in values else self.data, preset=preset, settings=settings
        )

    def _get_base_directory(self) -> str:
        # Messages show a path as it was given, for as long as that is valid.
        return "" if os.getcwd() == self.directory else self.directory
