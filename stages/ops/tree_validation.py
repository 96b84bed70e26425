"""Bounds checks of stored decision trees. scikit-learn follows their indices unchecked, and could crash."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor
from sklearn.tree._tree import TREE_LEAF, Tree

TREE_TYPES = (Tree, TreePredictor)


def validate_trees(value: Any, feature_count: int | None = None) -> None:
    """Raise ValueError if a tree within `value` could loop, or index outside its nodes or its input.

    `feature_count` is the input width that the enclosing estimators enforce.
    """
    if isinstance(value, Tree):
        if not 0 < value.node_count <= value.capacity:
            raise ValueError("a decision tree has a wrong node count")
        is_split = value.children_left != TREE_LEAF
        _validate_nodes(is_split, value.children_left, value.children_right, value.feature, feature_count)
    elif isinstance(value, TreePredictor):
        nodes = value.nodes
        if not len(nodes) or nodes["is_categorical"].any():
            raise ValueError("a decision tree is empty or has categorical splits")
        is_split = nodes["is_leaf"] == 0
        _validate_nodes(is_split, nodes["left"], nodes["right"], nodes["feature_idx"], feature_count)
    else:
        if isinstance(value, BaseEstimator):
            # An ensemble checks the input for its trees. A pipeline, which may widen it, stores no width.
            own_count = vars(value).get("n_features_in_")
            feature_count = own_count and min(own_count, feature_count or own_count)
        for child in _list_children(value):
            validate_trees(child, feature_count)


def _validate_nodes(
    is_split: np.ndarray, left: np.ndarray, right: np.ndarray, features: np.ndarray, feature_count: int | None
) -> None:
    children = np.stack([left, right])[:, is_split]
    if ((children <= np.flatnonzero(is_split)) | (children >= len(is_split))).any():
        raise ValueError("a decision tree has an invalid child index")
    if ((features[is_split] < 0) | (features[is_split] >= (feature_count or 0))).any():
        raise ValueError("a decision tree has an invalid feature index")


def _list_children(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set):
        return list(value)
    return [] if isinstance(value, type) else list(getattr(value, "__dict__", {}).values())
