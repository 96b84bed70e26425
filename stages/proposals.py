"""Region proposals by selective search (Uijlings et al., 2013), in the fast mode that R-CNN uses.

1. Graph-based segmentation divides the image into small segments of uniform color.
2. The two most similar adjacent regions merge, repeatedly, until one region covers the image. The bounding
   box of every region in that hierarchy is a proposal.
3. No single grouping finds every object, so there are eight hierarchies: two color spaces x two segmentation
   scales x two similarity measures.
4. The boxes of all hierarchies are ranked, and small boxes and duplicates are removed.

`proposals.method` selects this or another method from `common.components.PROPOSAL_METHODS`.
"""

from itertools import product

import cv2
import numpy as np

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import ProposalSettings
from rcnn.stages.common.threads import thread_map
from rcnn.stages.kernels.grouping import build_hierarchy, measure_segments
from rcnn.stages.kernels.histograms import PixelBins, bin_pixels, compute_histograms
from rcnn.stages.kernels.segmentation import PixelGraph, build_pixel_graph, segment_graph
from rcnn.stages.ops.proposal_selection import rank_boxes, resize_for_search, select_proposals

# Both give three channels in [0, 255].
COLOR_SPACES = (cv2.COLOR_RGB2HSV_FULL, cv2.COLOR_RGB2Lab)


def selective_search(image: np.ndarray, settings: ProposalSettings, *, jobs: int = 1) -> np.ndarray:
    """Return distinct float32 `(n, 4)` boxes in an RGB uint8 `(H, W, 3)` image, in descending rank.

    The first box is the whole image. The result is independent of `jobs`, and a smaller `settings.limit`
    gives a prefix of it.
    """
    if not settings.scales:
        raise RcnnError("proposals.scales is empty. Give at least one scale, such as [50, 100].")
    search_image = resize_for_search(image, max_size=settings.size)

    def describe_pixels(color_space: int) -> tuple[PixelGraph, PixelBins]:
        channels = _convert_color_space(search_image, color_space)
        bins = bin_pixels(channels, color_bins=settings.colour_bins, texture_bins=settings.texture_bins)
        return build_pixel_graph(channels, sigma=settings.sigma), bins

    def group_segments(task: tuple[tuple[PixelGraph, PixelBins], int]) -> list[np.ndarray]:
        (graph, bins), scale = task
        segment_map = segment_graph(graph, scale=scale, min_size=scale)
        segments = measure_segments(segment_map)
        color, texture = compute_histograms(segment_map, bins)
        # The similarities are color + texture + size + fill, and texture + size + fill.
        return [build_hierarchy(segments, np.hstack([color, texture])), build_hierarchy(segments, texture)]

    tasks = product(thread_map(describe_pixels, COLOR_SPACES, jobs), settings.scales)
    hierarchies = [boxes for pair in thread_map(group_segments, tasks, jobs) for boxes in pair]
    return select_proposals(rank_boxes(hierarchies, seed=settings.seed), search_image, image, settings)


def compute_initial_segments(image: np.ndarray, settings: ProposalSettings) -> np.ndarray:
    """Return the last initial segmentation, for visualization: `(h, w)` indices at the search resolution."""
    channels = _convert_color_space(resize_for_search(image, max_size=settings.size), COLOR_SPACES[-1])
    graph = build_pixel_graph(channels, sigma=settings.sigma)
    return segment_graph(graph, scale=settings.scales[-1], min_size=settings.scales[-1])


def _convert_color_space(image: np.ndarray, color_space: int) -> np.ndarray:
    """Return float32 `(3, H, W)` channels."""
    return np.array(cv2.split(cv2.cvtColor(image, color_space)), np.float32)
