"""Named components that are imported on first use."""

import pkgutil
from collections.abc import Iterator


class Registry[Component]:
    """Maps the choices of a setting to `"module:attribute"` references.

    No implementation is imported before `load`, so `rcnn status` stays fast, and a step's fingerprint can
    cover the selected implementation alone.
    """

    def __init__(self) -> None:
        self._references: dict[str, str] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._references)

    def register(self, name: str, reference: str) -> None:
        """Make the object at `reference`, as in `"rcnn.stages.ops.nms:nms"`, available as `name`."""
        self._references[name] = reference

    def get_module_name(self, name: str) -> str:
        """Return the name of the module that implements `name`, without importing it."""
        return self._references[name].partition(":")[0]

    def load(self, name: str) -> Component:
        """Import and return the component `name`."""
        return pkgutil.resolve_name(self._references[name])
