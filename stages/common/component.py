"""The implementations that a setting chooses between: rcnn's own, and users' plugins."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any, Self

from rcnn.stages.common.errors import PluginError, RcnnError, is_device_out_of_memory

logger = logging.getLogger(__name__)

# rcnn passes these keywords to a function that has a parameter of that name. They are not settings.
SUPPLIED_KEYWORDS = ("settings", "jobs", "max_count")


class Component(str):
    """A setting's value, such as "grid", that also carries the function and its parameter values.

    Like a `StrEnum` member, it compares and serializes as its name. So the settings alone take a plugin to a
    stage, a Dask worker or an unpickled `Detector`, and registering the name again changes none of those.
    """

    kind: str
    # A plugin's function. A built-in has a `"module:attribute"` reference, which is imported on first use, or
    # None if the preset implements it.
    target: Callable[..., Any] | str | None
    # The values of the keyword parameters that are settings.
    parameters: Mapping[str, Any]

    def __new__(
        cls, name: str, kind: str, target: Callable[..., Any] | str | None, parameters: Mapping[str, Any]
    ) -> Self:
        component = super().__new__(cls, name)
        component.kind = kind
        component.target = target
        component.parameters = parameters
        return component

    def __getnewargs__(self) -> tuple[Any, ...]:
        return str(self), self.kind, self.target, self.parameters

    @property
    def is_plugin(self) -> bool:
        return callable(self.target)

    @property
    def display_name(self) -> str:
        """The name in messages, as in "the proposals plugin 'grid'"."""
        return f"the {self.kind} plugin {str(self)!r}"

    def with_parameters(self, values: Mapping[str, Any]) -> "Component":
        """Return a copy in which `values` override the parameters."""
        return Component(str(self), self.kind, self.target, {**self.parameters, **values})

    def __call__(self, *inputs: Any, **supplied: Any) -> Any:
        """Call the function with `inputs`, its parameters, and those of `supplied` that it accepts."""
        assert self.target
        if isinstance(self.target, str):
            return resolve_name(self.target)(*inputs, **supplied)
        from inspect import signature

        accepted = signature(self.target).parameters
        keywords = {name: value for name, value in supplied.items() if name in accepted}
        with self.translate_errors():
            return self.target(*inputs, **self.parameters, **keywords)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn an exception in the plugin's code into a PluginError that names the plugin and the line."""
        try:
            yield
        except (PluginError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, RuntimeError) and is_device_out_of_memory(error):
                raise
            path = getattr(getattr(self.target, "__code__", None), "co_filename", None)
            raise self.create_error(f"raised {describe_exception(error, path)}") from error

    def create_error(self, problem: str) -> PluginError:
        """Return the error "The <kind> plugin '<name>' <problem>."."""
        return PluginError(f"The{self.display_name.removeprefix('the')} {problem.rstrip('.')}.")


class ComponentRegistry:
    """The choices of the setting `setting_key`. Their functions take the positional `inputs`."""

    def __init__(self, kind: str, setting_key: str, *, inputs: tuple[str, ...] = ()) -> None:
        self.kind = kind
        self.setting_key = setting_key
        self.section = setting_key.partition(".")[0]
        self.inputs = inputs
        self._components: dict[str, Component] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._components))

    def register(
        self, name: str, target: Callable[..., Any] | str | None, parameters: Mapping[str, Any] | None = None
    ) -> None:
        """Add a choice. A plugin replaces an earlier plugin of its name, as when a notebook cell is rerun."""
        if previous := self._components.get(name):
            if not previous.is_plugin:
                raise RcnnError(f"{self.setting_key}={name} is built in. Register another name.")
            if previous.target.__module__ != target.__module__:
                logger.warning(
                    f"{previous.display_name} of {previous.target.__module__} is replaced by that of "
                    f"{target.__module__}."
                )
        self._components[name] = Component(name, self.kind, target, parameters or {})

    def get(self, name: str) -> Component:
        """Return the component that a setting's value stands for."""
        return name if isinstance(name, Component) else self._components[name]


def describe_exception(error: BaseException, path: str | None) -> str:
    """Return an exception's type and message, with the last line of the file `path` that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    location = f" in {path}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{location}: {error}"


@contextmanager
def name_image_in_errors(image_name: object) -> Iterator[None]:
    """Add the image that was being processed to a PluginError."""
    try:
        yield
    except PluginError as error:
        raise PluginError(f"{image_name}: {error}") from error.__cause__
