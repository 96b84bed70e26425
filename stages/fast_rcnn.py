"""Fast R-CNN (Girshick, 2015): classify and regress all regions of an image from one feature map.

    feature map -> RoI pooling -> fc6 -> fc7 -> softmax over N + 1 classes
                                            -> four box deltas per class

Both outputs are trained together, on regions that are sampled from a few images per step. In joint Faster
R-CNN training, the regions are the current proposals of an RPN whose loss is minimized too.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rcnn.stages.backbones.fully_connected import ArrayLinear, FullyConnectedLayers, initialize_linear
from rcnn.stages.backbones.layers import FC_LAYERS, Weights, get_layer_arrays, list_layers
from rcnn.stages.common.device_batches import AdaptiveBatchSize
from rcnn.stages.common.devices import as_array, as_tensor, configure_torch, resolve_device
from rcnn.stages.common.settings import (
    FeatureSettings,
    FinetuneSettings,
    HeadSettings,
    PoolSettings,
    RpnSettings,
)
from rcnn.stages.common.structures import ArrayFeatures
from rcnn.stages.feature_maps import preprocess_image
from rcnn.stages.ops.box_coder import BoxCoder, decode_boxes
from rcnn.stages.ops.boxes import clip_boxes_to_image
from rcnn.stages.ops.classifier import Classifier, create_softmax_classifier
from rcnn.stages.ops.matcher import BACKGROUND, Matcher, sample_regions
from rcnn.stages.ops.regressor import Regressor
from rcnn.stages.ops.roi_pooling import compute_pooling_weights, get_bin_edges, scale_boxes_to_map
from rcnn.stages.rpn import RegionProposalNetwork, initialize_rpn
from rcnn.stages.training.image_batches import ImageBatch, ImageBatches, TrainableBackbone, TrainingImage
from rcnn.stages.training.image_trainer import ImageTrainer
from rcnn.stages.training.monitor import TrainingMonitor, TrainingResult
from rcnn.stages.training.randomness import RandomStream, apply_dropout, create_generator

# The weights are about the inverse standard deviations of the deltas.
BOX_CODER = BoxCoder((10, 10, 5, 5))
SOFTMAX_INIT_STD = 0.01
DELTA_INIT_STD = 0.001
# The scores are calibrated after this fraction of the steps. The calibration images then join the training.
CALIBRATION_FRACTION = 0.75
# Regions that are pooled at a time in inference, which bounds the memory.
_INFERENCE_BATCH_SIZE = 256


class RoiEncoder(nn.Module):
    """Maps regions of an `(H, W, C)` feature map to fc7. Boxes are in pixels of the original image.

    `weights` holds the linear layers `fc6`, `fc7` and optionally `reduce`, a 1 x 1 convolution of the map.
    """

    def __init__(
        self, weights: Weights, pool: PoolSettings, settings: HeadSettings, *, device: str = "cpu"
    ) -> None:
        super().__init__()
        self.reduce = ArrayLinear(weights, "reduce") if "reduce.weight" in weights else nn.Identity()
        self.fc_layers = FullyConnectedLayers(weights)
        self._pool = pool
        self._settings = settings
        self._batch_size = AdaptiveBatchSize(_INFERENCE_BATCH_SIZE)
        self._device = resolve_device(device)
        self.to(self._device)

    def pool_regions(self, feature_map: Tensor, boxes: np.ndarray, width: int, height: int) -> Tensor:
        """Return the `(n, bins * bins * C)` features of `(n, 4)` boxes in a `width x height` image."""
        boxes = scale_boxes_to_map(boxes, feature_map.shape, width, height)
        if self._settings.pooling == "max":
            from torchvision.ops import roi_pool

            # `roi_pool` rounds the corners to map positions, and includes both ends.
            corners = as_tensor(boxes + np.array([0, 0, -1, -1], np.float32), self._device)
            return roi_pool(feature_map.permute(2, 0, 1)[None], [corners], self._pool.grid).flatten(1)
        y_weights, x_weights = compute_pooling_weights(boxes, feature_map.shape, self._pool)
        # `(n, bins, W * C)` after pooling vertically, and `(n, bins, bins, C)` after pooling horizontally.
        bin_rows = as_tensor(y_weights, self._device) @ feature_map.flatten(1)
        bins = as_tensor(x_weights, self._device)[:, None] @ bin_rows.unflatten(2, feature_map.shape[1:])
        return bins.flatten(1)

    def extract_features(
        self, feature_map: np.ndarray | Tensor, boxes: np.ndarray, width: int, height: int, *, jobs: int = 1
    ) -> np.ndarray:
        """Return the float32 `(n, fc7 width)` features of `(n, 4)` boxes in a `width x height` image."""
        with configure_torch(self._device, jobs=jobs), torch.no_grad():
            reduced_map = self.reduce(as_tensor(feature_map, self._device))

            def compute_batch(batch: slice) -> Tensor:
                return self.fc_layers(self.pool_regions(reduced_map, boxes[batch], width, height))

            return as_array(torch.cat(list(self._batch_size.map(compute_batch, 0, len(boxes)))))


class FastRcnnHead(RoiEncoder):
    """Adds the output layers `softmax`, with the background first, and `offsets`, with 4 deltas per class."""

    def __init__(
        self,
        weights: Weights,
        pool: PoolSettings,
        settings: HeadSettings,
        finetune: FinetuneSettings,
        *,
        device: str = "cpu",
    ) -> None:
        super().__init__(weights, pool, settings, device=device)
        self.softmax = ArrayLinear(weights, "softmax").to(self._device)
        self.offsets = ArrayLinear(weights, "offsets").to(self._device)
        self._matcher = Matcher(finetune.positive_iou, finetune.positive_iou, min_iou=settings.background_iou)
        self._finetune = finetune

    def get_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters under the keys of `weights`."""
        return {key.removeprefix("fc_layers."): parameter for key, parameter in self.named_parameters()}

    def compute_loss(self, batch: ImageBatch, rng: np.random.Generator) -> Tensor:
        """Return the cross-entropy plus the positives' smooth L1 loss, as a mean over the sampled regions."""
        settings = self._finetune
        # Every image contributes an equal share of the regions.
        max_positives = math.ceil(settings.positives / len(batch))
        batch_size = math.ceil((settings.positives + settings.background) / len(batch))
        examples = []
        for feature_map, image in batch:
            object_boxes = image.ground_truth.boxes
            boxes = np.vstack([image.proposals, object_boxes])
            labels, object_indices = self._matcher(boxes, image.ground_truth)
            sampled = sample_regions(labels, rng, batch_size=batch_size, max_positives=max_positives)
            positives = sampled[labels[sampled] > BACKGROUND]
            pooled = self.pool_regions(self.reduce(feature_map), boxes[sampled], image.width, image.height)
            targets = BOX_CODER.encode(boxes[positives], object_boxes[object_indices[positives]])
            examples.append((pooled, labels[sampled], targets))
        pooled_per_image, labels_per_image, targets_per_image = zip(*examples, strict=True)
        labels = np.concatenate(labels_per_image)
        positives = np.flatnonzero(labels > BACKGROUND)
        to_tensor = partial(as_tensor, device=self._device)

        dropout = partial(apply_dropout, probability=settings.dropout, rng=rng)
        fc7 = self.fc_layers(torch.cat(pooled_per_image), dropout=dropout)
        classification_loss = functional.cross_entropy(self.softmax(fc7), to_tensor(labels), reduction="sum")
        # Only the deltas of a positive's ground-truth class are trained.
        deltas = self.offsets(fc7[to_tensor(positives)]).unflatten(1, (-1, 4))
        class_deltas = deltas[to_tensor(np.arange(len(positives))), to_tensor(labels[positives] - 1)]
        targets = to_tensor(np.concatenate(targets_per_image))
        box_regression_loss = functional.smooth_l1_loss(class_deltas, targets, reduction="sum")
        return (classification_loss + box_regression_loss) / max(len(labels), 1)

    def export_predictors(self, is_trained: np.ndarray) -> tuple[Classifier, Regressor]:
        """Return the output layers as an uncalibrated classifier and a regressor on fc7.

        `is_trained` is the `(N,)` mask of the classes with training examples.
        """
        weight, bias = map(as_array, self.softmax.parameters())
        classifier = create_softmax_classifier(weight, bias, is_trained)
        weight, bias = map(as_array, self.offsets.parameters())
        bias = bias.reshape(-1, 4)
        weight = weight.reshape(*bias.shape, -1)
        # The regressor predicts plain deltas, so the coder's weights are folded into the layer.
        return classifier, Regressor(BOX_CODER.remove_weights(weight.mT).mT, BOX_CODER.remove_weights(bias))


def initialize_head(
    pool: PoolSettings,
    settings: HeadSettings,
    pretrained_weights: Weights,
    *,
    channel_count: int,
    class_count: int,
    seed: int,
) -> Weights:
    """Return random weights of a `FastRcnnHead`, with any fc6 and fc7 of `pretrained_weights`."""
    rng = create_generator(seed, RandomStream.INITIALIZATION)
    weights: Weights = {}
    if pool.channels < channel_count:
        shape = (pool.channels, channel_count)
        weights |= initialize_linear("reduce", shape, rng, std=0.5 * channel_count**-0.5)
    width = min(pool.channels, channel_count) * (len(get_bin_edges(pool)) - 1) ** 2
    for layer in FC_LAYERS["fc7"]:
        if layer in list_layers(pretrained_weights):
            weights[f"{layer}.weight"], weights[f"{layer}.bias"] = get_layer_arrays(pretrained_weights, layer)
        else:
            weights |= initialize_linear(layer, (settings.width, width), rng, std=0.6 * width**-0.5)
        width = len(weights[f"{layer}.weight"])
    weights |= initialize_linear("softmax", (class_count + 1, width), rng, std=SOFTMAX_INIT_STD)
    return weights | initialize_linear("offsets", (4 * class_count, width), rng, std=DELTA_INIT_STD)


def train_fast_rcnn(
    images: Sequence[TrainingImage],
    finetune: FinetuneSettings,
    settings: HeadSettings,
    pool: PoolSettings,
    features: FeatureSettings,
    *,
    class_count: int,
    calibration_indices: Sequence[int] = (),
    withhold_throughout: bool = False,
    joint_rpn: RpnSettings | None = None,
    backbone: TrainableBackbone | None = None,
    pretrained_weights: Weights | None = None,
    initial_weights: Weights | None = None,
    device: str = "cpu",
    jobs: int = 1,
    monitor: TrainingMonitor | None = None,
) -> TrainingResult:
    """Train the head, and return the parts "heads", "backbone", "classifier" and "regressor".

    The images at `calibration_indices` are withheld until they have calibrated the scores, or with
    `withhold_throughout` for a later run to calibrate on. With `joint_rpn`, an RPN is trained too, supplies
    the proposals, and is returned as the part "rpn". Without `backbone`, the images load stored maps.
    `pretrained_weights` supplies fc6 and fc7, and `initial_weights` is the "heads" part of an earlier run.
    """
    batches = ImageBatches(
        images,
        finetune,
        batch_size=settings.photos,
        backbone=backbone,
        preprocess=partial(preprocess_image, settings=features),
        device=device,
        withheld_indices=calibration_indices,
        withheld_fraction=1 if withhold_throughout else CALIBRATION_FRACTION,
    )
    channel_count = batches.channel_count
    pretrained_weights = pretrained_weights or {}
    weights = initial_weights or initialize_head(
        pool,
        settings,
        pretrained_weights,
        channel_count=channel_count,
        class_count=class_count,
        seed=finetune.seed,
    )
    head = FastRcnnHead(weights, pool, settings, finetune, device=device)
    parts = {"heads": head.get_parameters()}
    rpn = None
    if joint_rpn:
        rpn_weights = initialize_rpn(images, joint_rpn, features, channel_count=channel_count)
        rpn = RegionProposalNetwork(rpn_weights, joint_rpn, features, device=device)
        parts["rpn"] = dict(rpn.named_parameters())

    def add_proposals(feature_map: Tensor, image: TrainingImage) -> tuple[Tensor, TrainingImage]:
        return feature_map, rpn.add_training_proposals(feature_map, image, jobs=jobs) if rpn else image

    def compute_loss(batch: ImageBatch, rng: np.random.Generator) -> Tensor:
        rpn_loss = rpn.compute_loss(batch, rng) if rpn else 0
        return rpn_loss + head.compute_loss([add_proposals(*example) for example in batch], rng)

    pretrained_layers = list_layers(pretrained_weights)
    trainer = ImageTrainer(
        parts, compute_loss, batches, pretrained_layers=pretrained_layers, jobs=jobs, monitor=monitor
    )
    labels = np.concatenate([image.ground_truth.labels for image in images])
    is_trained = np.bincount(labels, minlength=class_count) > 0
    # Train without the calibration images, calibrate on them unless a checkpoint has, and train on all.
    trainer.train(stop_step=batches.release_step)
    if not withhold_throughout and not trainer.extra_state:
        calibration_images = (images[index] for index in calibration_indices)
        examples = (add_proposals(batches.compute_feature_map(image), image) for image in calibration_images)
        with configure_torch(batches.device, jobs=jobs), torch.no_grad():
            trainer.extra_state = _calibrate_scores(head, examples, is_trained, jobs)
    trainer.train()

    result = trainer.get_result()
    classifier, regressor = head.export_predictors(is_trained)
    result.parts.update(classifier=vars(classifier) | trainer.extra_state, regressor=vars(regressor))
    if rpn:
        result.parts["rpn"]["anchors"] = rpn.anchor_shapes
    return result


def _calibrate_scores(
    head: FastRcnnHead, examples: Iterable[tuple[Tensor, TrainingImage]], is_trained: np.ndarray, jobs: int
) -> Weights:
    """Detect in images that `head` has not seen, and return the `slope` and `midpoint` of Platt scaling."""
    # Imports scipy, which detection does not need.
    from rcnn.stages.ops.calibration import LOG_ODDS_PRIOR, collect_calibration_examples, fit_sigmoids

    classifier, regressor = head.export_predictors(is_trained)
    labels = np.flatnonzero(is_trained)
    detections = []
    for feature_map, image in examples:
        fc7 = head.extract_features(feature_map, image.proposals, image.width, image.height, jobs=jobs)
        features = ArrayFeatures(fc7)
        deltas = regressor.predict_deltas(features)[:, labels].swapaxes(0, 1)
        boxes = clip_boxes_to_image(decode_boxes(image.proposals, deltas), image.width, image.height)
        scores = classifier.compute_scores(features)[:, labels]
        detections.append(collect_calibration_examples(boxes, scores, labels, image.ground_truth))
    slope, midpoint = fit_sigmoids(detections, len(is_trained), LOG_ODDS_PRIOR)
    return {"slope": slope, "midpoint": midpoint}
