"""The panels up to the regions' features: where proposals come from, and what the network sees of them."""

from typing import TYPE_CHECKING, cast

import cv2
import numpy as np

from rcnn.config.schema import Settings
from rcnn.datasets.images.decoding import DecodedImage, get_box_scale
from rcnn.inference.detector import Detector
from rcnn.inference.encoders.crops import CropEncoder
from rcnn.inference.model import ModelInput
from rcnn.reporting.explain.canvas import BLUE, ORANGE, PANEL_WIDTH, YELLOW, Canvas, Panel
from rcnn.stages.common.components import PROPOSAL_METHODS
from rcnn.stages.common.imagenet import IMAGENET_MEAN, IMAGENET_STD
from rcnn.stages.ops.roi_pooling import get_bin_edges
from rcnn.stages.proposals import compute_initial_segments
from rcnn.stages.warp import warp_regions

if TYPE_CHECKING:
    from rcnn.inference.rpn_proposer import RpnProposer

MAX_PROPOSAL_COUNT = 60
_CROP_COLUMN_COUNT = 3


def draw_region_panels(
    canvas: Canvas, detector: Detector, inputs: ModelInput, top_boxes: np.ndarray
) -> list[Panel]:
    """Return the panels of the results in `inputs`. `top_boxes` are the `(n, 4)` top-scoring proposals."""
    image = inputs.image
    assert image and inputs.proposals is not None
    settings = detector.settings
    map_panels = [] if inputs.feature_map is None else [_draw_feature_map(canvas, inputs.feature_map)]
    proposal_panel = _draw_proposals(canvas, inputs.proposals, settings)
    if settings.proposals.method == "rpn":
        panels = [
            *map_panels,
            *_draw_anchors(canvas, cast("RpnProposer", detector.model.proposer), inputs),
            proposal_panel,
        ]
    else:
        panels = [Panel("The image", f"{image.width} x {image.height} pixels.", canvas.pixels)]
        if settings.proposals.method == "selective_search":  # No other method exposes segments.
            panels.append(_draw_segmentation(canvas, image, settings))
        panels += [proposal_panel, *map_panels]
    if isinstance(detector.model.encoder, CropEncoder):
        return [*panels, _draw_crops(canvas, image, top_boxes, settings)]
    return [*panels, _draw_pooling(canvas, top_boxes[:1], settings)]


def _draw_segmentation(canvas: Canvas, image: DecodedImage, settings: Settings) -> Panel:
    segments = compute_initial_segments(image.pixels, settings.proposals)
    colors = cv2.resize(image.pixels, segments.shape[::-1], interpolation=cv2.INTER_AREA).reshape(-1, 3)
    color_sums = np.stack([np.bincount(segments.ravel(), channel) for channel in colors.T], axis=1)
    mean_colors = color_sums / np.bincount(segments.ravel())[:, None]
    resized = canvas.resize_to_image(segments.astype(np.float32)).astype(int)
    is_boundary = (np.diff(resized, axis=0, prepend=resized[:1]) != 0) | (
        np.diff(resized, prepend=resized[:, :1]) != 0
    )
    pixels = mean_colors[resized]
    pixels[is_boundary] *= 0.55
    caption = f"{len(mean_colors):,} segments of uniform color, which selective search merges."
    return Panel("Segmentation", caption, pixels.astype(np.uint8))


def _draw_proposals(canvas: Canvas, proposals: np.ndarray, settings: Settings) -> Panel:
    top_proposals = proposals[:MAX_PROPOSAL_COUNT]
    method = PROPOSAL_METHODS.get(settings.proposals.method)
    description = f"from {method.display_name}" if method.is_plugin else "that may hold an object"
    caption = f"The top {len(top_proposals)} of {len(proposals):,} boxes {description}."
    return Panel("Proposals", caption, canvas.draw_boxes(canvas.create_dimmed(), top_proposals, YELLOW))


def _draw_feature_map(canvas: Canvas, feature_map: np.ndarray) -> Panel:
    """Show the first three principal components as red, green and blue."""
    height, width, channel_count = feature_map.shape
    centered = feature_map.reshape(-1, channel_count) - feature_map.mean(axis=(0, 1))
    components = centered @ np.linalg.svd(centered, full_matrices=False).Vh[:3].T
    components = np.pad(components, ((0, 0), (0, 3 - components.shape[1])))  # A tiny map has fewer.
    low, high = np.percentile(components, (1, 99), axis=0)
    colors = 255 * np.clip((components - low) / np.maximum(high - low, 1e-9), 0, 1)
    caption = f"{width} x {height} x {channel_count} values. Similar colors are similar features."
    return Panel(
        "Feature map", caption, canvas.resize_to_image(colors.reshape(height, width, 3).astype(np.uint8))
    )


def _draw_anchors(canvas: Canvas, proposer: "RpnProposer", inputs: ModelInput) -> list[Panel]:
    assert inputs.feature_map is not None
    height, width, _ = inputs.feature_map.shape
    anchors, objectness, _ = proposer.network.score_anchors(inputs.feature_map, inputs.width, inputs.height)
    anchors = anchors.reshape(height, width, -1, 4)
    pixels = canvas.create_dimmed()
    centers = (anchors[:, :, 0, :2] + anchors[:, :, 0, 2:]) / 2 * canvas.scale
    for center in centers.reshape(-1, 2).astype(int).tolist():
        cv2.circle(pixels, center, 1, (220, 220, 220))
    for index, box in enumerate(anchors[height // 2, width // 2]):
        canvas.draw_boxes(pixels, box, (YELLOW, BLUE, ORANGE)[index // 3 % 3], thickness=2)

    probabilities = (1 + np.tanh(objectness.reshape(height, width, -1).max(axis=2) / 2)) / 2
    heat_map = cv2.applyColorMap((255 * probabilities).astype(np.uint8), cv2.COLORMAP_INFERNO)
    heat_map = canvas.resize_to_image(cv2.cvtColor(heat_map, cv2.COLOR_BGR2RGB))
    return [
        Panel(
            "Anchors",
            f"{anchors.shape[2]} shapes around each dot, {objectness.size:,} boxes in total.",
            pixels,
        ),
        Panel(
            "Objectness",
            "The best anchor per position, from dark (0) to bright (1).",
            cv2.addWeighted(heat_map, 0.75, canvas.pixels, 0.25, 0),
        ),
    ]


def _draw_crops(canvas: Canvas, image: DecodedImage, boxes: np.ndarray, settings: Settings) -> Panel:
    pixels = canvas.create_blank()
    pitch = PANEL_WIDTH // _CROP_COLUMN_COUNT
    side = pitch - 6
    margin = round(side * settings.warp.context / settings.warp.size)
    boxes = boxes[: _CROP_COLUMN_COUNT * ((canvas.panel_height + 6) // pitch)]
    crops = warp_regions(image.pixels, boxes / get_box_scale(image.width, image.height), settings.warp)
    for index, crop in enumerate(crops):
        colors = np.clip(255 * (crop * IMAGENET_STD + IMAGENET_MEAN), 0, 255).astype(np.uint8)
        thumbnail = cv2.resize(colors, (side, side), interpolation=cv2.INTER_AREA)
        cv2.rectangle(thumbnail, (margin, margin), (side - 1 - margin, side - 1 - margin), YELLOW)
        y, x = np.multiply(divmod(index, _CROP_COLUMN_COUNT), pitch)
        pixels[y : y + side, x : x + side] = thumbnail
    caption = f"Each box is warped to {settings.warp.size} px, with {settings.warp.context} px of context."
    return Panel("Warped crops", caption, pixels)


def _draw_pooling(canvas: Canvas, boxes: np.ndarray, settings: Settings) -> Panel:
    pixels = canvas.create_dimmed()
    edges = get_bin_edges(settings.pool)
    for x1, y1, x2, y2 in boxes:
        x_edges, y_edges = np.meshgrid(x1 + edges * (x2 - x1), y1 + edges * (y2 - y1))
        bins = np.dstack([x_edges[:-1, :-1], y_edges[:-1, :-1], x_edges[1:, 1:], y_edges[1:, 1:]])
        canvas.draw_boxes(pixels, bins, BLUE)
    caption = f"A box's features are the map's {settings.heads.pooling} in each bin"
    caption += ", context too." if settings.pool.context else "."
    return Panel("Pooling", caption, canvas.draw_boxes(pixels, boxes, YELLOW, thickness=2))
