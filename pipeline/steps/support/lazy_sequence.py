"""A sequence that loads each item on access and keeps none, so that memory does not grow with its length."""

from collections.abc import Callable, Sequence
from typing import Any


class LazySequence[Item](Sequence[Item]):
    def __init__(self, load: Callable[[int], Item], length: int) -> None:
        self._load = load
        self._indices = range(length)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._load(self._indices[index])
