"""Region classification: one linear SVM per class, trained with hard-negative mining.

1. Positives are the ground-truth boxes of the class. Negatives are the regions whose IoU with all of those is
   below `svm.negative_iou`. The regions in between are ignored.
2. There are millions of negatives, but one that scores below -1 has no loss and does not affect the solution.
   So each SVM scans the images for hard negatives, refits after `svm.refit_after` new ones, and evicts those
   that became easy. The first images were scanned with the worst weights, so they are scanned again.
3. With `svm.background`, one more SVM separates the objects of all classes from the background. It changes no
   class's score: it only discards regions before regression and NMS.
4. Cross-validated scores calibrate one sigmoid per class, which maps a margin to a probability.

A plugin's classifier takes the SVM's role in the same loop: see `training/estimator_mining.py`.

Groups of classes are independent, so they may be trained on different machines:

    groups = group_labels(class_count, settings)
    shards = [SvmTrainer(images, class_count, settings).train(groups)]  # or one shard per slice of `groups`
    classifier, log = build_classifier(shards, class_count)
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import batched
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import SvmSettings
from rcnn.stages.common.structures import LabeledRegions
from rcnn.stages.common.threads import limit_blas_threads, thread_map
from rcnn.stages.ops import calibration
from rcnn.stages.ops.boxes import box_iou, find_best_matches, get_crowd_mask
from rcnn.stages.ops.classifier import Classifier, create_softmax_classifier
from rcnn.stages.ops.feature_scaling import compute_feature_scale
from rcnn.stages.ops.nonlinear import ANY_OBJECT, apply_estimators
from rcnn.stages.training import hard_negatives
from rcnn.stages.training.feature_pool import FeatureRows, read_examples
from rcnn.stages.training.hard_negatives import MiningState, MiningSvm, ScoreModel, TrainedSvm

# Limits on the proposals that are positives if `svm.positive_iou` is below 1. The second is approximate.
MAX_PROPOSALS_PER_OBJECT = 8
MAX_PROPOSALS_PER_CLASS = 4000
# A group of SVMs is mined in one pass, because reading an image's features costs more than scoring them.
MAX_GROUP_SIZE = 25
# The solver's tolerances. A looser one during mining saves little time, and misses negatives.
MINING_TOLERANCE = 0.005
FINAL_TOLERANCE = 0.0005
# This many images are scanned twice, and calibrate the scores.
REVISITED_IMAGE_COUNT = 100


class SvmShard(NamedTuple):
    """The SVMs of some groups, and their cross-validated detections."""

    svms: list[TrainedSvm]
    calibration_examples: list[calibration.CalibrationExamples]


def select_positives(
    image: LabeledRegions, *, iou_threshold: float, proposal_limits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the region indices and labels of the positives: the ground-truth boxes, then some proposals.

    An object of class `c` adds its first `proposal_limits[c]` proposals whose IoU reaches `iou_threshold`.
    """
    labels = image.ground_truth.labels
    object_indices, ious = find_best_matches(image.proposals, image.ground_truth.boxes)
    proposals = []
    for index, label in enumerate(labels):
        matches = np.flatnonzero((object_indices == index) & (ious >= iou_threshold))
        proposals.append(matches[: proposal_limits[label]])
    proposal_labels = np.repeat(labels, list(map(len, proposals)))
    return np.concatenate([image.ground_truth_indices, *proposals]), np.concatenate([labels, proposal_labels])


def select_negatives(image: LabeledRegions, labels: np.ndarray, *, iou_threshold: float) -> np.ndarray:
    """Return the `(regions, len(labels))` mask of negatives. `labels` may include `ANY_OBJECT`.

    A negative of a class has an IoU below `iou_threshold` with all its objects, and is outside its crowds.
    """
    ground_truth = image.ground_truth
    overlaps_object = box_iou(image.boxes, ground_truth.boxes) >= iou_threshold
    # (regions, annotations), where the annotations are the objects followed by the crowds.
    overlaps = np.hstack([overlaps_object, get_crowd_mask(image.boxes, ground_truth.crowd_boxes)])
    annotation_labels = np.concatenate([ground_truth.labels, ground_truth.crowd_labels])
    has_label = (annotation_labels[:, None] == labels) | (labels == ANY_OBJECT)
    # The product counts, per region and label, the overlapping annotations with that label.
    return overlaps.astype(np.float32) @ has_label == 0


def group_labels(class_count: int, settings: SvmSettings) -> list[list[int]]:
    """Return the groups of labels that are mined together. `ANY_OBJECT` is the background SVM's label."""
    labels = np.arange(ANY_OBJECT if settings.background else 0, class_count)
    return [group.tolist() for group in np.array_split(labels, math.ceil(len(labels) / MAX_GROUP_SIZE))]


def count_progress_steps(image_count: int, group_count: int) -> int:
    """Return how often `SvmTrainer.train` calls `on_progress`. `calibrate_softmax` counts as 0 groups."""
    return image_count + group_count * (image_count + min(image_count, REVISITED_IMAGE_COUNT))


@dataclass
class SvmTrainer:
    """Trains on `images`, which are read one at a time. The result is independent of `jobs`.

    `calibration_indices` are the images that fine-tuning has not seen. None means all images.
    `create_svm` takes the arguments of `MiningState`.
    """

    images: Sequence[LabeledRegions]
    class_count: int
    settings: SvmSettings
    _: KW_ONLY
    calibration_indices: Sequence[int] | None = None
    create_svm: Callable[..., MiningState] = MiningSvm
    jobs: int = 1
    on_progress: Callable[[], None] = lambda: None

    @limit_blas_threads()
    def train(self, label_groups: Sequence[Sequence[int]]) -> SvmShard:
        """Train the SVMs of some or all of the groups from `group_labels`."""
        self._scale = compute_feature_scale(self.images, mean_norm=self.settings.feature_norm, jobs=self.jobs)
        # The size of the largest group determines the cache size, which must be the same in every shard.
        group_size = len(group_labels(self.class_count, self.settings)[0])
        svm_groups = hard_negatives.create_svms(
            *self._read_positives(),
            label_groups,
            self.settings,
            group_size=group_size,
            scale=self._scale,
            create_svm=self.create_svm,
        )
        # Images that fine-tuning has not seen come first, because the first images calibrate the scores.
        order = _shuffle_indices(len(self.images))
        unseen = set(order if self.calibration_indices is None else self.calibration_indices)
        order.sort(key=lambda index: index not in unseen)
        revisited = order[:REVISITED_IMAGE_COUNT]

        shard = SvmShard([], [])
        for svms in svm_groups:
            self._mine_negatives(svms, order, MINING_TOLERANCE)
            self._mine_negatives(svms, revisited, FINAL_TOLERANCE)
            # This must follow all mining: an SVM that lacks hard negatives scores the background too high.
            examples = self._cross_validate(svms, [index for index in revisited if index in unseen])
            shard.calibration_examples.extend(examples)
            shard.svms.extend(svm.finish() for svm in svms)
        return shard

    def _read_positives(self) -> tuple[list[FeatureRows], np.ndarray]:
        """Return the positives per image, and the labels of all of them."""
        # The maximum number of proposals per object, by class. By default only ground-truth boxes are used.
        limits = np.zeros(self.class_count, np.int64)
        positive_iou = self.settings.positive_iou
        if positive_iou < 1:
            counts = sum(
                np.bincount(image.ground_truth.labels, minlength=self.class_count) for image in self.images
            )
            limits = np.clip(MAX_PROPOSALS_PER_CLASS // np.maximum(counts, 1), 1, MAX_PROPOSALS_PER_OBJECT)

        def read_image(index: int) -> tuple[FeatureRows, np.ndarray]:
            image = self.images[index]
            regions, labels = select_positives(image, iou_threshold=positive_iou, proposal_limits=limits)
            return read_examples(image, index, regions, scale=self._scale), labels

        positives = []
        positive_labels = []
        for rows, labels in thread_map(read_image, range(len(self.images)), self.jobs):
            positives.append(rows)
            positive_labels += labels.tolist()
            self.on_progress()
        if not positive_labels:
            raise RcnnError("The training images have no labeled objects. Check the labels with `rcnn data`.")
        return positives, np.array(positive_labels)

    def _mine_negatives(self, svms: list[MiningState], image_indices: list[int], tolerance: float) -> None:
        """Scan the images, refitting each SVM when it is due. Then refit all of them to `tolerance`."""
        if not svms:  # No class of this group has a positive.
            for _ in image_indices:
                self.on_progress()
            return
        rounds = hard_negatives.split_into_rounds(image_indices, visited_count=svms[0].visited_image_count)
        for round_indices, limit in rounds:
            search = partial(self._find_negatives, svms=svms, limit=limit)
            for rows, mask in thread_map(search, round_indices, self.jobs):
                hard_negatives.cache_negatives(svms, rows, mask)
                self.on_progress()
            if self.settings.negatives == "mined":
                due_svms = [svm for svm in svms if svm.needs_refit()]
                hard_negatives.refit_svms(due_svms, tolerance=MINING_TOLERANCE, jobs=self.jobs)
                for svm in svms:
                    svm.evict_excess()
        hard_negatives.refit_svms(svms, tolerance=tolerance, jobs=self.jobs)

    def _find_negatives(
        self, index: int, *, svms: list[MiningState], limit: int
    ) -> tuple[FeatureRows, np.ndarray]:
        """Return an image's `n` new negatives, and the `(n, len(svms))` mask of the SVMs that take each."""
        image = self.images[index]
        labels = np.array([svm.label for svm in svms])
        mask = select_negatives(image, labels, iou_threshold=self.settings.negative_iou)
        # A region that an SVM has cached is not added again.
        for column, svm in enumerate(svms):
            mask[svm.get_cached_regions(index), column] = False

        if self.settings.negatives == "mined":
            scores = _compute_margins(image, [svm.model for svm in svms])
            mask &= scores > np.array([svm.hard_above for svm in svms], scores.dtype)
            # Each SVM takes only its `limit` hardest.
            for column in range(len(svms)):
                hard = np.flatnonzero(mask[:, column])
                hardest_first = hard[np.argsort(-scores[hard, column], kind="stable")]
                mask[hardest_first[limit:], column] = False
        else:
            mask &= hard_negatives.sample_negatives(
                svms, image_index=index, image_count=len(self.images), region_count=len(mask)
            )
        regions = np.flatnonzero(mask.any(axis=1))
        return read_examples(image, index, regions, scale=self._scale), mask[regions]

    def _cross_validate(
        self, svms: list[MiningState], image_indices: list[int]
    ) -> list[calibration.CalibrationExamples]:
        """Detect in each fold of the images with SVMs that are refitted without that fold."""
        svms = [svm for svm in svms if svm.label != ANY_OBJECT]
        if not svms:
            return []

        def fit_folds() -> Iterator[tuple[int, dict[int, ScoreModel]]]:
            for fold in batched(image_indices, math.ceil(svms[0].fold_fraction * len(self.images))):
                fits = thread_map(methodcaller("fit_without", fold), svms, self.jobs)
                if models := {svm.label: model for svm, model in zip(svms, fits, strict=True) if model}:
                    yield from ((index, models) for index in fold)

        def collect_examples(item: tuple[int, dict[int, ScoreModel]]) -> calibration.CalibrationExamples:
            index, models = item
            image = self.images[index]
            scores = _compute_margins(image, list(models.values()))
            return calibration.collect_proposal_examples(image, scores, np.array(list(models)))

        return list(thread_map(collect_examples, fit_folds(), self.jobs))


def build_classifier(
    shards: Sequence[SvmShard], class_count: int
) -> tuple[Classifier, dict[str, np.ndarray]]:
    """Return the calibrated classifier and the mining log (see `tabulate_logs`), from all shards in order."""
    svms = [svm for shard in shards for svm in shard.svms]
    weights = np.zeros((class_count, len(svms[0].model.weights)), np.float32)
    bias = np.zeros(class_count, np.float32)
    trained = np.zeros(class_count, bool)
    background = {}
    for svm in svms:
        if svm.label == ANY_OBJECT:
            # Negating "any object" gives the background SVM.
            background["background_weights"] = -svm.model.weights[None]
            background["background_bias"] = -np.array([svm.model.bias])
            background["background_bound"] = np.array([-svm.min_object_score], np.float32)
        else:
            weights[svm.label] = svm.model.weights
            bias[svm.label] = svm.model.bias
            trained[svm.label] = True
    examples = [image_examples for shard in shards for image_examples in shard.calibration_examples]
    if score_ranges := {svm.label: svm.score_range for svm in svms if svm.score_range}:
        ranges = np.array([score_ranges.get(label, (0, 0)) for label in range(class_count)])
        slope, midpoint = calibration.fit_sigmoids_to_any_scale(examples, ranges)
    else:
        slope, midpoint = calibration.fit_sigmoids(examples, class_count, calibration.MARGIN_PRIOR)
    classifier = Classifier(weights, bias, np.array(False), trained, slope, midpoint, **background)
    return classifier, hard_negatives.tabulate_logs(svms)


@limit_blas_threads()
def calibrate_softmax(
    images: Sequence[LabeledRegions],
    layer: tuple[np.ndarray, np.ndarray] | None,
    *,
    calibration_indices: Sequence[int] | None = None,
    jobs: int = 1,
    on_progress: Callable[[], None] = lambda: None,
) -> tuple[Classifier, dict[str, np.ndarray]]:
    """Return the fine-tuned softmax as a calibrated classifier that replaces the SVMs, and an empty log.

    `layer` is its `(1 + classes, d)` weights and `(1 + classes,)` bias, with the background first. The
    options are those of `SvmTrainer`.
    """
    if layer is None:
        raise RcnnError("svm.classifier=softmax needs a fine-tuned network. Set finetune.steps above 0.")
    weights, bias = (np.asarray(array, np.float32) for array in layer)
    class_count = len(bias) - 1
    trained = np.zeros(class_count, bool)
    for labels in thread_map(lambda index: images[index].ground_truth.labels, range(len(images)), jobs):
        trained[labels] = True
        on_progress()
    softmax = create_softmax_classifier(weights, bias, trained)

    def collect_examples(index: int) -> calibration.CalibrationExamples:
        image = images[index]
        scores = softmax.compute_scores(image.features)[:, trained]
        return calibration.collect_proposal_examples(image, scores, np.flatnonzero(trained))

    if calibration_indices is None:
        calibration_indices = _shuffle_indices(len(images))[:REVISITED_IMAGE_COUNT]
    examples = list(thread_map(collect_examples, calibration_indices, jobs))
    slope, midpoint = calibration.fit_sigmoids(examples, class_count, calibration.LOG_ODDS_PRIOR)
    return replace(softmax, slope=slope, midpoint=midpoint), hard_negatives.tabulate_logs([])


def _compute_margins(image: LabeledRegions, models: Sequence[ScoreModel]) -> np.ndarray:
    """Return the `(regions, len(models))` scores."""
    weights = np.array([model.weights for model in models])
    margins = image.features.compute_scores(weights) + np.array([model.bias for model in models])
    estimators = {column: model.estimator for column, model in enumerate(models) if model.estimator}
    return apply_estimators(estimators, image.features, margins)


def _shuffle_indices(count: int) -> list[int]:
    return np.random.default_rng(0).permutation(count).tolist()
