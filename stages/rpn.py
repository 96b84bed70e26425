"""The region proposal network (RPN) of Faster R-CNN (Ren et al., 2015).

Every position of the feature map has k anchors. A 3 x 3 convolution feeds two 1 x 1 convolutions, which
predict two class scores (background, object) and four box deltas per anchor. The proposals are the
top-scoring anchors after regression and NMS.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rcnn.stages.backbones.fully_connected import ArrayLinear, initialize_linear
from rcnn.stages.backbones.layers import Weights
from rcnn.stages.common.devices import as_array, as_tensor, configure_torch, resolve_device
from rcnn.stages.common.settings import FeatureSettings, FinetuneSettings, RpnSettings
from rcnn.stages.feature_maps import compute_resize_scale, preprocess_image
from rcnn.stages.ops.anchors import compute_anchor_shapes, fit_anchor_sizes, generate_anchors
from rcnn.stages.ops.box_coder import BoxCoder
from rcnn.stages.ops.boxes import box_area, clip_boxes_to_image
from rcnn.stages.ops.matcher import BACKGROUND, Matcher, sample_regions
from rcnn.stages.ops.nms import nms
from rcnn.stages.training.image_batches import ImageBatch, ImageBatches, TrainableBackbone, TrainingImage
from rcnn.stages.training.image_trainer import ImageTrainer
from rcnn.stages.training.monitor import TrainingMonitor, TrainingResult
from rcnn.stages.training.randomness import RandomStream, create_generator

BOX_CODER = BoxCoder((1, 1, 1, 1))
INIT_STD = 0.01
# The smooth L1 loss is quadratic below this error, as in the original code.
SMOOTH_L1_BETA = 1 / 9
# Proposals with a shorter side, in pixels of the backbone's input, are dropped.
MIN_PROPOSAL_SIDE = 2


class RegionProposalNetwork(nn.Module):
    """The RPN's layers. Feature maps are `(H, W, C)`, and boxes are in pixels of the original image.

    `weights` holds `anchors`, the `(k, 2)` widths and heights in pixels of the backbone's input, and the
    convolutions as linear layers: `window` over 3 x 3 x C values, `scores` and `offsets`. In that form,
    training evaluates only the sampled positions.
    """

    def __init__(
        self, weights: Weights, settings: RpnSettings, features: FeatureSettings, *, device: str = "cpu"
    ) -> None:
        super().__init__()
        self.anchor_shapes = weights["anchors"]
        self.window = ArrayLinear(weights, "window")
        self.scores = ArrayLinear(weights, "scores")
        self.offsets = ArrayLinear(weights, "offsets")
        self._matcher = Matcher(settings.positive_iou, settings.negative_iou, allow_low_quality_matches=True)
        self._settings = settings
        self._features = features
        self._device = resolve_device(device)
        self.to(self._device)

    def forward(self, feature_map: Tensor, anchor_indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the `(n, 2)` logits and `(n, 4)` deltas at `(n,)` indices into the `H * W * k` anchors.

        Anchors are ordered by row, then column, then shape. The logits are for background and object.
        """
        _, column_count, channel_count = feature_map.shape
        shape_count = len(self.anchor_shapes)
        positions, position_indices = np.unique(anchor_indices // shape_count, return_inverse=True)

        # Gather the 3 x 3 window around every position from the flattened, zero-padded map. Unlike that of
        # `index_select`, the gradient of `embedding` is deterministic on CUDA.
        padded_map = functional.pad(feature_map, (0, 0, 1, 1, 1, 1)).flatten(0, 1)
        padded_width = column_count + 2
        y, x = np.divmod(positions, column_count)
        top_left_indices = y * padded_width + x
        window_offsets = (np.arange(3)[:, None] * padded_width + np.arange(3)).ravel()
        window_indices = as_tensor(top_left_indices[:, None] + window_offsets, self._device)
        windows = functional.embedding(window_indices, padded_map).view(len(positions), 9 * channel_count)

        hidden = self.window(windows).relu()
        # Every position predicts for all of its k anchors. Select the requested ones.
        rows = as_tensor(position_indices * shape_count + anchor_indices % shape_count, self._device)
        return self.scores(hidden).view(-1, 2)[rows], self.offsets(hidden).view(-1, 4)[rows]

    def score_anchors(
        self, feature_map: np.ndarray | Tensor, width: int, height: int, *, jobs: int = 1
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return all `(H * W * k, 4)` anchors of a `width x height` image, their log-odds and deltas."""
        anchors = self._generate_anchors(feature_map.shape, width, height)
        with configure_torch(self._device, jobs=jobs), torch.no_grad():
            logits, deltas = self(as_tensor(feature_map, self._device), np.arange(len(anchors)))
            return anchors, as_array(logits[:, 1] - logits[:, 0]), as_array(deltas)

    def propose(
        self,
        feature_map: np.ndarray | Tensor,
        width: int,
        height: int,
        *,
        candidate_count: int,
        limit: int | None,
        jobs: int = 1,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return at most `limit` `(n, 4)` proposals and their `(n,)` descending objectness log-odds.

        Boxes are float32 `[x1, y1, x2, y2]`, clipped to the `width x height` image. The `candidate_count`
        top-scoring anchors enter NMS, and ties go to the lower anchor index.
        """
        anchors, objectness, deltas = self.score_anchors(feature_map, width, height, jobs=jobs)
        candidates = np.argsort(-objectness, kind="stable")[:candidate_count]
        boxes = clip_boxes_to_image(BOX_CODER.decode(anchors[candidates], deltas[candidates]), width, height)
        min_side = MIN_PROPOSAL_SIDE / compute_resize_scale(width, height, self._features)
        # In a very thin image, half of its side is large enough.
        is_valid = (boxes[:, 2:] - boxes[:, :2] >= np.minimum(min_side, (width / 2, height / 2))).all(axis=1)
        boxes = boxes[is_valid]
        objectness = objectness[candidates[is_valid]]
        kept_indices = nms(boxes, objectness, self._settings.nms, limit=limit)
        return boxes[kept_indices], objectness[kept_indices]

    def add_training_proposals(
        self, feature_map: Tensor, image: TrainingImage, *, jobs: int
    ) -> TrainingImage:
        """Return `image` with the current proposals, as many as the training of a Fast R-CNN head takes."""
        proposals, _ = self.propose(
            feature_map,
            image.width,
            image.height,
            candidate_count=self._settings.training_candidates,
            limit=self._settings.training_limit,
            jobs=jobs,
        )
        return replace(image, proposals=proposals)

    def compute_loss(self, batch: ImageBatch, rng: np.random.Generator) -> Tensor:
        """Return the cross-entropy plus the positives' smooth L1 loss, as a mean over anchors and images."""
        return torch.stack([self._compute_image_loss(*example, rng) for example in batch]).mean()

    def _compute_image_loss(
        self, feature_map: Tensor, image: TrainingImage, rng: np.random.Generator
    ) -> Tensor:
        anchors = self._generate_anchors(feature_map.shape, image.width, image.height)
        # Anchors that cross the image border are ignored.
        is_inside = ((anchors[:, :2] >= 0) & (anchors[:, 2:] <= (image.width, image.height))).all(axis=1)
        anchors = anchors[is_inside]
        labels, object_indices = self._matcher(anchors, image.ground_truth)
        batch_size = self._settings.batch
        sampled = sample_regions(labels, rng, batch_size=batch_size, max_positives=batch_size // 2)
        is_positive = labels[sampled] > BACKGROUND
        positives = sampled[is_positive]
        object_boxes = image.ground_truth.boxes[object_indices[positives]]
        targets = as_tensor(BOX_CODER.encode(anchors[positives], object_boxes), self._device)

        logits, deltas = self(feature_map, np.flatnonzero(is_inside)[sampled])
        classes = as_tensor(is_positive, self._device).long()
        classification_loss = functional.cross_entropy(logits, classes, reduction="sum")
        deltas = deltas[: len(positives)]  # `sample_regions` puts the positives first.
        box_regression_loss = functional.smooth_l1_loss(deltas, targets, reduction="sum", beta=SMOOTH_L1_BETA)
        return (classification_loss + box_regression_loss) / max(len(sampled), 1)

    def _generate_anchors(self, map_shape: Sequence[int], width: int, height: int) -> np.ndarray:
        scale = compute_resize_scale(width, height, self._features)
        return generate_anchors(self.anchor_shapes / scale, map_shape, width, height)


def initialize_rpn(
    images: Sequence[TrainingImage], settings: RpnSettings, features: FeatureSettings, *, channel_count: int
) -> Weights:
    """Return random weights for maps of `channel_count`. Unset anchor sizes are fitted to `images`."""
    sizes: Sequence[float] | None = settings.sizes
    if not sizes:
        object_sizes = []
        short_sides = []
        for image in images:
            scale = compute_resize_scale(image.width, image.height, features)
            object_sizes.append(scale * np.sqrt(box_area(image.ground_truth.boxes)))
            short_sides.append(scale * min(image.width, image.height))
        sizes = fit_anchor_sizes(np.concatenate(object_sizes), np.median(short_sides).item(), settings.ratios)
    shapes = compute_anchor_shapes(sizes, settings.ratios)
    rng = create_generator(settings.seed, RandomStream.INITIALIZATION)
    return {
        "anchors": shapes,
        **initialize_linear("window", (settings.width, 9 * channel_count), rng, std=INIT_STD),
        **initialize_linear("scores", (2 * len(shapes), settings.width), rng, std=INIT_STD),
        **initialize_linear("offsets", (4 * len(shapes), settings.width), rng, std=INIT_STD),
    }


def train_rpn(
    images: Sequence[TrainingImage],
    settings: RpnSettings,
    features: FeatureSettings,
    *,
    backbone: TrainableBackbone | None = None,
    initial_weights: Weights | None = None,
    device: str = "cpu",
    jobs: int = 1,
    monitor: TrainingMonitor | None = None,
) -> TrainingResult:
    """Train an RPN on one image per step, and return the parts "rpn" and "backbone".

    Without `backbone`, the images load stored maps. `initial_weights` is the "rpn" part of an earlier run.
    """
    # The trainer reads `FinetuneSettings`. Their default momentum and weight decay are the paper's.
    names = ("steps", "optimiser", "rate", "decay_every", "new_layer_rate", "seed")
    batches = ImageBatches(
        images,
        FinetuneSettings(**{name: getattr(settings, name) for name in names}),
        batch_size=1,
        backbone=backbone,
        preprocess=partial(preprocess_image, settings=features),
        device=device,
    )
    channel_count = batches.channel_count
    weights = initial_weights or initialize_rpn(images, settings, features, channel_count=channel_count)
    rpn = RegionProposalNetwork(weights, settings, features, device=device)
    parts = {"rpn": dict(rpn.named_parameters())}
    trainer = ImageTrainer(parts, rpn.compute_loss, batches, jobs=jobs, monitor=monitor, section="rpn")
    trainer.train()
    result = trainer.get_result()
    result.parts["rpn"]["anchors"] = rpn.anchor_shapes
    return result
