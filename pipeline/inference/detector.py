"""The Python interface for detection: `Detector` and `selective_search`."""

import logging
import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from rcnn.config.schema import Settings, create_settings, parse_settings
from rcnn.datasets.images.sources import ImageLike, load_image, load_images
from rcnn.engine.hardware import limit_native_threads, resolve_jobs
from rcnn.inference.bundled import BUNDLED_MODEL_NAME, resolve_model_path
from rcnn.inference.detections import Detections, convert_to_named
from rcnn.inference.model import Model, ModelInput
from rcnn.inference.model_file import ModelFile, read_model_file, write_model_file
from rcnn.inference.multiprocess import PicklableModel, call_fork_safe
from rcnn.inference.search_proposer import SearchProposer
from rcnn.stages.common.component import name_image_in_errors
from rcnn.stages.common.errors import RcnnError
from rcnn.stages.common.settings import DEFAULT_SCORE_THRESHOLD
from rcnn.stages.common.threads import map_overlapped

if TYPE_CHECKING:
    from rcnn.datasets.types import Dataset
    from rcnn.inference.metrics import Metrics

logger = logging.getLogger(__name__)

# The other settings are fixed by training.
ADJUSTABLE_SETTINGS = ("proposals", "rpn.nms", "rpn.candidates", "detect", "backbone.engine")
_MAX_REPR_CLASS_COUNT = 3


class Detector:
    """`Detector.load("voc")("image.jpg")` returns the image's `boxes`, `labels` and `scores`.

    A detector is thread-safe, and can be pickled together with its plugins.
    """

    def __init__(self, model_file: ModelFile, device: str = "auto", jobs: int | None = None) -> None:
        self.preset = model_file.preset
        self.classes = model_file.classes
        self.training_image_digests = model_file.training_image_digests
        self.jobs = resolve_jobs(jobs)
        self._picklable_model = PicklableModel(model_file, device)
        self._picklable_model.get_or_build()

    @property
    def settings(self) -> Settings:
        return self._picklable_model.model_file.settings

    @property
    def model(self) -> Model:
        return self._picklable_model.get_or_build()

    def __repr__(self) -> str:
        names = [*map(repr, self.classes[:_MAX_REPR_CLASS_COUNT])]
        if len(self.classes) > len(names):
            names.append(f"... {len(self.classes) - len(names)} more")
        backbone_name = str(self.settings.backbone.name)
        return f"<Detector preset={self.preset!r} backbone={backbone_name!r} classes=[{', '.join(names)}]>"

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] = BUNDLED_MODEL_NAME,
        device: str = "auto",
        jobs: int | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Self:
        """Load a model file, or "voc". `settings`, such as `{"proposals.limit": 300}`, override its own."""
        overrides = parse_settings(settings or {})
        replaced_keys = overrides.keys() & {"proposals.method", "detect.nms_method"}
        model_file = read_model_file(resolve_model_path(path), replaced_keys=replaced_keys)
        adjustable = list(ADJUSTABLE_SETTINGS)
        if model_file.backbone_sha256:
            adjustable.append("backbone.weights")
        if fixed_keys := sorted(key for key in overrides if {key, key.split(".")[0]}.isdisjoint(adjustable)):
            raise RcnnError(
                f"A trained model's {fixed_keys[0]} cannot change. These can: {', '.join(adjustable)}."
            )
        return cls(model_file.with_overrides(overrides) if overrides else model_file, device, jobs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file with the current settings. It replaces only a model, which it backs up."""
        write_model_file(Path(path).expanduser(), self._picklable_model.model_file)

    def __call__(
        self, image: ImageLike, proposals: ArrayLike | None = None, threshold: float = DEFAULT_SCORE_THRESHOLD
    ) -> Detections:
        """Return the detections that score at least `threshold`, by descending score.

        Labels are class names. Boxes are `[x1, y1, x2, y2]` in pixels of the upright image, and so are
        `proposals`, which replace the model's own.
        """
        detections = self.detect_with_tail(image, proposals=proposals, threshold=threshold)
        return detections[detections.scores >= threshold]

    def detect_stream(
        self, images: Iterable[ImageLike], *, threshold: float = DEFAULT_SCORE_THRESHOLD
    ) -> Generator[Detections, None, None]:
        """Yield each image's detections in order, and decode the next image during inference.

        `images` is read one image ahead, on the calling thread, and may be endless. An error ends the stream
        after the results of the earlier images.
        """
        validate_score_threshold(threshold)
        futures = map_overlapped(partial(self, threshold=threshold), load_images(images))

        # A nested generator, so that invalid arguments raise before the first `next`.
        def iterate_results() -> Generator[Detections, None, None]:
            with closing(futures):
                for future in futures:
                    yield future.result()

        return iterate_results()

    def evaluate(self, data: "str | os.PathLike[str] | Dataset", split: str | None = None) -> "Metrics":
        """Return the metrics on a labeled dataset, without the images that the model was trained on.

        `split` defaults to `val`, `valid` or `test`, or to all images of a dataset with at most one split.
        """
        from rcnn.inference.evaluation import evaluate_detector

        return call_fork_safe(partial(evaluate_detector, self, data, split=split))

    def detect_with_tail(
        self, image: ImageLike, *, proposals: ArrayLike | None = None, threshold: float
    ) -> Detections:
        """Return what `__call__` does, followed by each class's best detections below `threshold`."""
        validate_score_threshold(threshold)
        image = load_image(image)
        inputs = ModelInput(image.width, image.height, image=image, jobs=self.jobs)
        if proposals is not None:
            inputs.proposals = _parse_proposals(proposals)
        detect = limit_native_threads()(self.model.detect)
        with name_image_in_errors(image.name):
            detections = call_fork_safe(partial(detect, inputs, score_threshold=threshold))
        limit = self.settings.detect.limit
        if limit and threshold and limit in np.bincount(detections.labels[detections.scores >= threshold]):
            logger.warning(
                f"a class reached detect.limit={limit}, so objects may be missing. Set detect.limit=auto."
            )
        return convert_to_named(detections, self.classes)


def selective_search(image: ImageLike, **settings: Any) -> np.ndarray:
    """Return float32 `(n, 4)` proposals in descending rank. Keywords are `proposals` settings."""
    values = parse_settings({f"proposals.{name}": value for name, value in settings.items()})
    proposal_settings = create_settings(values).proposals
    if proposal_settings.method == "rpn":
        raise RcnnError("An RPN is part of a trained model. Choose the method selective_search or opencv.")
    image = load_image(image)
    with limit_native_threads(), name_image_in_errors(image.name):
        return SearchProposer(proposal_settings).propose(image, jobs=resolve_jobs(None))


def validate_score_threshold(threshold: float) -> None:
    """Raise RcnnError unless `threshold` is a probability."""
    if not isinstance(threshold, Real):
        raise RcnnError(f"threshold must be a number, got {threshold!r}.")
    if not 0 <= float(threshold) <= 1:
        raise RcnnError(f"threshold must be in [0, 1], got {threshold}.")


def _parse_proposals(proposals: ArrayLike) -> np.ndarray:
    error = RcnnError("proposals must be (n, 4) finite x1, y1, x2, y2 in pixels, with x1 < x2 and y1 < y2.")
    try:
        boxes = np.asarray(proposals, np.float32)
    except (ValueError, TypeError):
        raise error from None
    if not boxes.size:
        return boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,) or not np.isfinite(boxes).all() or (boxes[:, 2:] <= boxes[:, :2]).any():
        raise error
    return boxes
