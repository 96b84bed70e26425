"""The region encoders: built from `(parts, settings, device)`, they map a `ModelInput` to `Regions`."""

from typing import Any

from rcnn.stages.common.registry import Registry

# By `Preset.encoder`.
REGION_ENCODERS = Registry[Any]()
REGION_ENCODERS.register("crops", "rcnn.inference.encoders.crops:CropEncoder")
REGION_ENCODERS.register("pooled", "rcnn.inference.encoders.pooled:PooledEncoder")
REGION_ENCODERS.register("head", "rcnn.inference.encoders.head:HeadEncoder")
