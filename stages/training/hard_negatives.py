"""The state of an SVM during hard-negative mining: its bounded cache of negatives, refits, and their log."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rcnn.stages.common.components import SVM_SOLVERS
from rcnn.stages.common.settings import SvmSettings
from rcnn.stages.common.threads import thread_map
from rcnn.stages.kernels.svm_problem import SvmProblem, SvmSolution
from rcnn.stages.ops.nonlinear import ANY_OBJECT, Predict
from rcnn.stages.training.feature_pool import FeaturePool, FeatureRows

# The SVMs of a group share this much memory for negatives. Each caches a number of negatives within the
# bounds, plus some per positive.
NEGATIVE_CACHE_BYTES = 1_600_000_000
CAPACITY_BOUNDS = (3000, 12000)
CAPACITY_PER_POSITIVE = 3

# The images of a round are searched in parallel under the same weights. An SVM takes a limited number of
# negatives per round, because at first nearly all of them are hard.
MAX_IMAGES_PER_ROUND = 16
MAX_NEGATIVES_PER_ROUND = 1000

# A cross-validation fit has this tolerance, and uses this many of the hardest negatives per support vector.
CROSS_VALIDATION_TOLERANCE = 0.02
NEGATIVES_PER_SUPPORT_VECTOR = 2

# A region inside the background SVM's margin is never discarded.
BACKGROUND_MARGIN = -1.0

LOGGED_NEGATIVE_COUNT = 8
# The field names are stored in the artifact. `photos` counts visited images, and `photo` is an image index.
REFIT_DTYPE = np.dtype([("class", "i4"), ("photos", "i4"), ("negatives", "i4"), ("objective", "f8")])
HARDEST_DTYPE = np.dtype([("class", "i4"), ("photo", "i4"), ("box", "f4", 4), ("score", "f4")])


class ScoreModel(NamedTuple):
    """float32 `(d,)` weights for unscaled features, and a bias. A nonlinear `estimator` replaces both."""

    weights: np.ndarray
    bias: np.float32
    estimator: Predict | None = None


class TrainedSvm(NamedTuple):
    """The result of mining for one label. The two logs hold rows of `REFIT_DTYPE` and `HARDEST_DTYPE`."""

    label: int
    model: ScoreModel
    # The model of `ANY_OBJECT` discards the regions that score below this. No training positive does.
    min_object_score: float
    refit_log: list[tuple]
    hardest_log: list[tuple]
    # For a plugin: the typical scores of a hard negative and of a positive, and a nonlinear estimator.
    score_range: tuple[float, float] | None = None
    archive: np.ndarray | None = None


@dataclass
class MiningState(ABC):
    """One classifier in training. `positives` and `negatives` are slots of `pool`, scaled by `scale`.

    A refit sorts `negatives` by descending score, and later additions follow them. They never exceed
    `capacity`.
    """

    label: int
    positives: np.ndarray
    pool: FeaturePool
    settings: SvmSettings
    _: KW_ONLY
    capacity: int
    scale: float
    # The size of a cross-validation fold, as a fraction of all images.
    fold_fraction: ClassVar[float] = 0.1

    def __post_init__(self) -> None:
        self.negatives = np.empty(0, np.int64)
        self.model = ScoreModel(np.zeros(self.pool.rows.codes.shape[1], np.float32), np.float32(0))
        self.visited_image_count = 0
        # A negative that scores above this is hard.
        self.hard_above = self.settings.hard_above
        # The maximum number of negatives after a refit, which leaves capacity for two rounds.
        self.max_retained_count = self.capacity - 2 * MAX_NEGATIVES_PER_ROUND
        self._refit_log: list[tuple] = []
        # As of the last refit: one entry per positive, then one per retained negative.
        self._scores = np.zeros(len(self.positives))

    @abstractmethod
    def needs_refit(self) -> bool:
        """Return whether a refit is due after this round."""

    @abstractmethod
    def compute_refit(self, tolerance: float) -> Any:
        """Fit to all cached examples. This changes no state, so it can run in parallel."""

    @abstractmethod
    def apply_refit(self, refit: Any) -> None:
        """Adopt the result of `compute_refit`, and evict the easy negatives."""

    @abstractmethod
    def evict_excess(self) -> None:
        """Make capacity for another round, if no refit has."""

    @abstractmethod
    def fit_without(self, image_indices: Sequence[int]) -> ScoreModel | None:
        """Approximate the last refit without some images. Return None if they hold all the positives."""

    def get_cached_regions(self, image_index: int) -> np.ndarray:
        """Return the region indices of the cached negatives that come from one image."""
        rows = self.pool.rows
        return rows.region_indices[self.negatives[rows.image_indices[self.negatives] == image_index]]

    def finish(self) -> TrainedSvm:
        """Release the negatives, and return the result of the last refit."""
        rows = self.pool.rows
        positive_scores, negative_scores = np.split(self._scores, [len(self.positives)])
        hardest_log = [
            (self.label, rows.image_indices[slot], rows.boxes[slot].copy(), score)
            for slot, score in zip(self.negatives[:LOGGED_NEGATIVE_COUNT], negative_scores, strict=False)
        ]
        self.pool.release(self.negatives)
        min_object_score = min(BACKGROUND_MARGIN, positive_scores.min())
        return TrainedSvm(self.label, self.model, min_object_score, self._refit_log, hardest_log)

    def _retain_negatives(self, retained: np.ndarray, scores: np.ndarray, objective: float) -> np.ndarray:
        """Keep `negatives[retained]`, and log a refit. Return the kept indices of all examples' `scores`."""
        self.pool.release(np.delete(self.negatives, retained))
        self.negatives = self.negatives[retained]
        examples = np.concatenate([np.arange(len(self.positives)), len(self.positives) + retained])
        self._scores = scores[examples]
        self._refit_log.append((self.label, self.visited_image_count, len(retained), objective))
        return examples


class MiningSvm(MiningState):
    """A linear SVM, which is refitted from its last solution."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._solver = SVM_SOLVERS.load(self.settings.solver)
        self._alphas = np.zeros(len(self.positives))

    def needs_refit(self) -> bool:
        """Return whether there are first negatives, `refit_after` new ones, or too many for another round."""
        new_count = len(self.positives) + len(self.negatives) - len(self._alphas)
        is_full = len(self.negatives) > self.max_retained_count + MAX_NEGATIVES_PER_ROUND
        return is_full or new_count >= (self.settings.refit_after if self._refit_log else 1)

    def compute_refit(self, tolerance: float) -> SvmSolution:
        return self._solve(slice(None), tolerance)

    def apply_refit(self, refit: SvmSolution) -> None:
        """Adopt a solution, and evict the negatives below `evict_below` or beyond capacity."""
        scores = refit.scores[len(self.positives) :]
        retained_count = min(int(np.sum(scores >= self.settings.evict_below)), self.max_retained_count)
        retained = np.argsort(-scores, kind="stable")[:retained_count]
        self._alphas = refit.alphas[self._retain_negatives(retained, refit.scores, refit.objective)]
        self.model = self._unscale_weights(refit.weights)

    def evict_excess(self) -> None:
        """Do nothing, because a full cache triggers a refit."""

    def fit_without(self, image_indices: Sequence[int]) -> ScoreModel | None:
        slot_images = self.pool.rows.image_indices
        positives = np.flatnonzero(~np.isin(slot_images[self.positives], image_indices))
        negatives = np.flatnonzero(~np.isin(slot_images[self.negatives], image_indices))
        if not len(positives):
            return None
        support_count = np.count_nonzero(self._alphas[len(self.positives) :])
        hardest = len(self.positives) + negatives[: NEGATIVES_PER_SUPPORT_VECTOR * support_count]
        solution = self._solve(np.concatenate([positives, hardest]), CROSS_VALIDATION_TOLERANCE)
        return self._unscale_weights(solution.weights)

    def _solve(self, examples: np.ndarray | slice, tolerance: float) -> SvmSolution:
        """Solve from the last solution. `examples` indexes the positives followed by the negatives."""
        slots = np.concatenate([self.positives, self.negatives])
        alphas = np.pad(self._alphas, (0, len(slots) - len(self._alphas)))
        signs = np.where(np.arange(len(slots)) < len(self.positives), 1.0, -1.0)[examples]
        costs = self.settings.c * np.where(signs > 0, self.settings.positive_weight, 1.0)
        rows = self.pool.rows
        bias_feature = float(self.settings.bias_feature)
        problem = SvmProblem(rows.codes, rows.scales, slots[examples], signs, costs, bias_feature)
        return self._solver(problem, initial_alphas=alphas[examples], tolerance=tolerance)

    def _unscale_weights(self, weights: np.ndarray) -> ScoreModel:
        return ScoreModel(weights[:-1] * self.scale, weights[-1] * self.settings.bias_feature)


def create_svms(
    positives: Sequence[FeatureRows],
    positive_labels: np.ndarray,
    label_groups: Sequence[Sequence[int]],
    settings: SvmSettings,
    *,
    group_size: int,
    scale: float,
    create_svm: Callable[..., MiningState],
) -> list[list[MiningState]]:
    """Return, per group, an untrained SVM for each label that has positives.

    `positives` has one entry per image, and `positive_labels` one per row of them. All SVMs share one pool,
    which holds the negatives of one group at a time. `group_size` SVMs share `NEGATIVE_CACHE_BYTES`.
    """
    row_bytes = 2 * positives[0].codes.shape[1]  # int16
    base_capacity = int(np.clip(NEGATIVE_CACHE_BYTES // (row_bytes * group_size), *CAPACITY_BOUNDS))
    masks = {label: (positive_labels == label) | (label == ANY_OBJECT) for label in chain(*label_groups)}
    capacities = {label: base_capacity + CAPACITY_PER_POSITIVE * int(masks[label].sum()) for label in masks}
    negative_capacity = max(sum(capacities[label] for label in group) for group in label_groups)
    pool = FeaturePool(len(positive_labels) + negative_capacity, positives[0])
    slots = np.concatenate([pool.add(rows, reference_counts=1) for rows in positives])
    svms = {
        label: create_svm(label, slots[mask], pool, settings, capacity=capacities[label], scale=scale)
        for label, mask in masks.items()
        if mask.any()
    }
    return [[svms[label] for label in group if label in svms] for group in label_groups]


def split_into_rounds(image_indices: list[int], *, visited_count: int) -> Iterator[tuple[list[int], int]]:
    """Yield each round's images, and the maximum number of negatives per image and SVM in that round.

    Rounds grow from one image as the weights converge. `visited_count` images were searched before.
    """
    start = 0
    while start < len(image_indices):
        size = min(1 + (visited_count + start) // 2, MAX_IMAGES_PER_ROUND)
        round_indices = image_indices[start : start + size]
        yield round_indices, MAX_NEGATIVES_PER_ROUND // len(round_indices)
        start += size


def cache_negatives(svms: Sequence[MiningState], rows: FeatureRows, mask: np.ndarray) -> None:
    """Record a visit to one image. The `(n, len(svms))` mask selects the `n` rows that each SVM caches."""
    slots = svms[0].pool.add(rows, reference_counts=mask.sum(axis=1))
    for svm, svm_mask in zip(svms, mask.T, strict=True):
        svm.negatives = np.concatenate([svm.negatives, slots[svm_mask]])
        svm.visited_image_count += 1


def refit_svms(svms: Sequence[MiningState], *, tolerance: float, jobs: int) -> None:
    """Refit each SVM to its cached examples on `jobs` threads, and evict its easy negatives."""
    refits = list(thread_map(lambda svm: svm.compute_refit(tolerance), svms, jobs))
    for svm, refit in zip(svms, refits, strict=True):
        svm.apply_refit(refit)


def sample_negatives(
    svms: Sequence[MiningState], *, image_index: int, image_count: int, region_count: int
) -> np.ndarray:
    """Return a `(region_count, len(svms))` mask of random regions: one image's share of each SVM's cache."""
    totals = np.array([svm.max_retained_count for svm in svms])
    counts = totals * (image_index + 1) // image_count - totals * image_index // image_count
    return np.random.default_rng(image_index).permutation(region_count)[:, None] < counts


def tabulate_logs(svms: Sequence[TrainedSvm]) -> dict[str, np.ndarray]:
    """Return the columns `refit_<field>` of `REFIT_DTYPE`, and `hardest_<field>` of `HARDEST_DTYPE`.

    A plugin has no objective. Its `refit_ranking_error` is the fraction of the pairs of a positive and a new
    negative that the previous model ranked wrongly.
    """
    refits = np.array([row for svm in svms for row in svm.refit_log], REFIT_DTYPE)
    hardest = np.array([row for svm in svms for row in svm.hardest_log], HARDEST_DTYPE)
    columns = {f"refit_{field}": refits[field].copy() for field in REFIT_DTYPE.names or ()}
    if any(svm.score_range for svm in svms):
        columns["refit_ranking_error"] = columns.pop("refit_objective")
    return columns | {f"hardest_{field}": hardest[field].copy() for field in HARDEST_DTYPE.names or ()}
