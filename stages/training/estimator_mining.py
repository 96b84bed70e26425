"""Hard-negative mining for the classifier of a plugin, whose scores have an unknown scale.

- A negative is hard if it ranks among the highest-scoring ones, because the hinge's thresholds do not apply.
- A refit retains the hardest negatives, and as many random others. A forest or a density model would
  otherwise forget the negatives that it has learned.
- An estimator has no warm start, so it is refitted only when the number of visited images has doubled.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_auc_score

from rcnn.stages.common.components import CLASSIFIERS
from rcnn.stages.common.errors import PluginError
from rcnn.stages.ops.estimators import FittedEstimator
from rcnn.stages.ops.nonlinear import ANY_OBJECT, BLOCK_ROWS
from rcnn.stages.training import hard_negatives
from rcnn.stages.training.estimator_fitting import extract_linear_model, fit_estimator, fit_semaphore
from rcnn.stages.training.estimator_validation import store_estimator
from rcnn.stages.training.hard_negatives import MiningState, ScoreModel, TrainedSvm

# The maximum number of cached negatives, apart from those per positive.
BASE_CAPACITY = 4000
# Fewer new negatives are not worth a refit, and some estimators reject so few.
MIN_NEW_NEGATIVES = 100
# The number of positives on which the stored estimator is verified.
_VERIFIED_ROW_COUNT = 16


@dataclass(kw_only=True)
class MiningEstimator(MiningState):
    """One estimator of the plugin `settings.classifier` in training. `class_names` are for errors."""

    class_names: Sequence[str]
    # Each fold costs a whole fit.
    fold_fraction = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        capacity = min(
            self.capacity, BASE_CAPACITY + hard_negatives.CAPACITY_PER_POSITIVE * len(self.positives)
        )
        # One round must always fit. The rest is for new, for the hardest and for random negatives.
        self._share = (capacity - hard_negatives.MAX_NEGATIVES_PER_ROUND) // 3
        self.max_retained_count = 2 * self._share
        self.hard_above = -np.inf
        self._retained_count = 0
        self._refit_image_count = 0

    def needs_refit(self) -> bool:
        """Return whether there are enough new negatives, and twice as many images as at the last refit."""
        new_count = len(self.negatives) - self._retained_count
        return new_count >= MIN_NEW_NEGATIVES and self.visited_image_count >= 2 * self._refit_image_count

    def evict_excess(self) -> None:
        """Keep only the hardest of the negatives that were added since the last refit."""
        retained, new = np.split(self.negatives, [self._retained_count])
        if len(new) > self._share:
            new = new[np.argsort(-self._compute_scores(self.model, new), kind="stable")]
            self.pool.release(new[self._share :])
            self.negatives = np.concatenate([retained, new[: self._share]])

    def compute_refit(self, tolerance: float) -> tuple[ScoreModel, np.ndarray, float] | None:
        """Return a new model, its scores and the last one's ranking error, or None without new negatives."""
        new = self.negatives[self._retained_count :]
        if not len(new):
            return None
        previous_scores = self._compute_scores(self.model, np.concatenate([self.positives, new]))
        ranking_error = 1 - roc_auc_score(
            np.arange(len(previous_scores)) < len(self.positives), previous_scores
        )
        model = self._fit_model(self.positives, self.negatives)
        return (
            model,
            self._compute_scores(model, np.concatenate([self.positives, self.negatives])),
            ranking_error,
        )

    def apply_refit(self, refit: tuple[ScoreModel, np.ndarray, float] | None) -> None:
        """Adopt the model, and retain the hardest negatives and as many random others."""
        if refit is None:
            return
        self.model, scores, ranking_error = refit
        negative_scores = scores[len(self.positives) :]
        hardest, others = np.split(np.argsort(-negative_scores, kind="stable"), [self._share])
        if len(negative_scores) >= self.max_retained_count:
            self.hard_above = negative_scores[hardest[-1]]
        # A region's priority is a fixed hash, so that early negatives are as likely to stay as late ones.
        rows = self.pool.rows
        slots = self.negatives[others]
        priorities = (
            rows.image_indices[slots] * 2246822519 + rows.region_indices[slots] * 2654435761
        ) % 2**32
        sampled = others[np.sort(np.argsort(priorities, kind="stable")[: self._share])]
        self._retain_negatives(np.concatenate([hardest, sampled]), scores, ranking_error)
        self._retained_count = len(self.negatives)
        self._refit_image_count = self.visited_image_count

    def fit_without(self, image_indices: Sequence[int]) -> ScoreModel | None:
        """Fit without some images. Return None if the other examples are too few."""
        positives, negatives = (
            slots[~np.isin(self.pool.rows.image_indices[slots], image_indices)]
            for slots in (self.positives, self.negatives)
        )
        if len(positives) and len(negatives):
            with suppress(PluginError):  # The fit to all examples has succeeded.
                return self._fit_model(positives, negatives)
        return None

    def finish(self) -> TrainedSvm:
        """Release the negatives, and return the result of the last refit without any object of the plugin."""
        positive_scores, negative_scores = np.split(self._scores, [len(self.positives)])
        typical_negative = np.median(negative_scores[: self._share]) if len(negative_scores) else 0.0
        archive = None
        if isinstance(self.model.estimator, FittedEstimator):
            archive = store_estimator(
                self.model.estimator, self._read_rows(self.positives[:_VERIFIED_ROW_COUNT])
            )
        trained = super().finish()
        return trained._replace(
            model=trained.model._replace(estimator=None),
            # A region is discarded only if it scores below every example.
            min_object_score=float(self._scores.min()),
            score_range=(float(typical_negative), float(np.median(positive_scores))),
            archive=archive,
        )

    def _fit_model(self, positives: np.ndarray, negatives: np.ndarray) -> ScoreModel:
        plugin = CLASSIFIERS.get(self.settings.classifier)
        subject = "Background model" if self.label == ANY_OBJECT else f"Class {self.class_names[self.label]}"
        targets = np.repeat([1, 0], [len(positives), len(negatives)])
        with fit_semaphore:
            rows = self._read_rows(np.concatenate([positives, negatives]))
            fitted = fit_estimator(plugin, rows, targets, scale=self.scale, subject=subject)
            linear = extract_linear_model(fitted, rows)
        if linear is None:
            return ScoreModel(np.zeros_like(self.model.weights), np.float32(0), fitted)
        return ScoreModel(linear[0], np.float32(linear[1]))

    def _compute_scores(self, model: ScoreModel, slots: np.ndarray) -> np.ndarray:
        predict = model.estimator or (lambda rows: rows @ model.weights + model.bias)
        blocks = np.split(slots, range(BLOCK_ROWS, len(slots), BLOCK_ROWS))
        return np.concatenate([predict(self._read_rows(block)) for block in blocks])

    def _read_rows(self, slots: np.ndarray) -> np.ndarray:
        """Return the unscaled float32 features."""
        return self.pool.rows.codes[slots] * (self.pool.rows.scales[slots, None] / self.scale)
