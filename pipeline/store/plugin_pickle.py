"""Pickling objects that hold plugins, for a process that has not loaded them."""

import sys
import threading
from typing import Any

import cloudpickle

from rcnn.store.plugin_fingerprints import is_user_file

# cloudpickle's set of modules to pickle by value is global.
_registry_lock = threading.Lock()


def pickle_with_user_code(value: Any) -> bytes:
    """Return a pickle that includes the user's functions, so that the receiver runs this very version."""
    with _registry_lock:
        registered_names = cloudpickle.list_registry_pickle_by_value()
        modules = [
            module
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] not in ("rcnn", "__main__")
            and name not in registered_names
            and str(path := getattr(module, "__dict__", {}).get("__file__")).endswith(".py")
            and module.__name__ == name
            and is_user_file(path)
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(value)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
