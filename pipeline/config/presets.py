"""The registry of presets. The lower layers reach a preset only through it."""

from typing import TYPE_CHECKING

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.registry import Registry

if TYPE_CHECKING:
    from rcnn.presets.base import Preset

DEFAULT_PRESET = "classic"

PRESETS = Registry["type[Preset]"]()
PRESETS.register("classic", "rcnn.presets.classic:ClassicPreset")
PRESETS.register("shared", "rcnn.presets.shared:SharedPreset")
PRESETS.register("fast", "rcnn.presets.fast:FastPreset")
PRESETS.register("faster", "rcnn.presets.faster:FasterPreset")


def get_preset(name: object) -> "Preset":
    """Return the preset with this name, in any letter case."""
    if str(name).lower() not in PRESETS:
        raise RcnnError(f"There is no preset {name!r}. The presets are: {', '.join(PRESETS)}.")
    return PRESETS.load(str(name).lower())()
