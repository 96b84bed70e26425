"""Loading the nonlinear estimators of a model."""

from rcnn.config.plugins import LOAD_ADVICE, find_component
from rcnn.config.schema import Settings
from rcnn.stages.common.component import Component, ComponentRegistry
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.ops.estimator_archive import MissingPluginError, load_estimator
from rcnn.stages.ops.nonlinear import Predict, StoredEstimators


def load_estimators(
    stored: StoredEstimators, registry: ComponentRegistry, settings: Settings
) -> dict[int, Predict]:
    """Return the estimators by label. Only a custom class needs its plugin, in `settings` or `registry`."""
    name = stored.plugin_name
    [plugin] = settings.get_components(registry.setting_key)
    if plugin != name:  # A model file does not store this setting.
        plugin = find_component(registry, name) or Component(name, registry.kind, None, {})
    try:
        return {label: load_estimator(archive, plugin) for label, archive in stored.archives.items()}
    except MissingPluginError as error:
        raise RcnnError(
            f"The model needs {plugin.display_name}, with its class {error}. "
            f"Load a plugin with {LOAD_ADVICE}."
        ) from None
    except RcnnError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise RcnnError(
            f"The model's estimators of {plugin.display_name} cannot be loaded ({reason}). "
            "Copy or train it again."
        ) from error
