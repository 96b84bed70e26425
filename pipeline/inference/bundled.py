"""The model that comes with the package, and the resolution of model names."""

import os
from pathlib import Path

BUNDLED_MODEL_NAME = "voc"
BUNDLED_MODEL_PATH = Path(__file__).parents[1] / "models" / "voc.rcnn"
# What `rcnn train` writes by default.
DEFAULT_MODEL_FILE = "model.rcnn"


def is_bundled(model: str | os.PathLike[str]) -> bool:
    """Return whether `model` names the bundled model. A file called `voc` is `./voc`, or a `Path`."""
    return isinstance(model, str) and model.lower() == BUNDLED_MODEL_NAME


def resolve_model_path(model: str | os.PathLike[str]) -> Path:
    """Return the file of a model name or path."""
    return BUNDLED_MODEL_PATH if is_bundled(model) else Path(model).expanduser()


def get_default_model() -> str:
    """Return the working directory's model if there is one, else the bundled model."""
    return DEFAULT_MODEL_FILE if os.path.lexists(DEFAULT_MODEL_FILE) else BUNDLED_MODEL_NAME
