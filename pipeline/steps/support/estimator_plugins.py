"""What the steps `svm` and `regress` share to train the estimators of a plugin."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from rcnn.engine.context import StepContext
from rcnn.stages.common.component import Component
from rcnn.stages.common.process_state import share_context
from rcnn.stages.common.registry import Registry

logger = logging.getLogger(__name__)

# By the kind of plugin. The built-in learners neither import these nor have them in their fingerprints.
ESTIMATOR_TRAINERS = Registry[Any]()
ESTIMATOR_TRAINERS.register("classifier", "rcnn.stages.training.estimator_mining:MiningEstimator")
ESTIMATOR_TRAINERS.register("regressor", "rcnn.stages.training.estimator_regression:fit_box_estimator")


def map_shards_with_plugin[Result](
    context: StepContext,
    function: Callable[[StepContext, Sequence[Any]], Result],
    items: Sequence[Any],
    plugin: Component,
) -> list[Result]:
    """Return `context.map_shards(function, items)`, and log the first warning of each category."""
    results = context.map_shards(partial(_call_and_record_warnings, function), items)
    first_messages: dict[str, str] = {}
    for _, messages in results:
        first_messages = messages | first_messages
    for category, message in first_messages.items():
        logger.warning(f"{plugin.display_name} gave a {category}: {message}")
    return [result for result, _ in results]


def _call_and_record_warnings[Result](
    function: Callable[[StepContext, Sequence[Any]], Result], context: StepContext, items: Sequence[Any]
) -> tuple[Result, dict[str, str]]:
    with _record_warnings() as records:
        result = function(context, items)
    return result, {
        record.category.__name__: str(record.message).strip().partition("\n")[0] for record in records[::-1]
    }


@share_context
@contextmanager
def _record_warnings() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as records:
        yield records
