"""Tune any model that can be exported."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from numbers import Real
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import ArrayLike, NDArray

from lowering.opening import open_source, source_weights
from lowering.passes.errors import LoweringError, refuse
from lowering.passes.weights import FLOAT32
from lowering.runtime.engine import _usable_cores
from lowering.spec import Spec
from lowering.training.adam import Adam
from lowering.training.backpropagation import Backpropagation
from lowering.training.batch import batch_inputs
from lowering.training.checkpoint import write_checkpoint
from lowering.training.graph import training_graph


class Trainer:
    """A model's weights in float32, and Adam's state for those that are trained.

    `trainable` is one or more shell-style patterns of the source's tensor names, and
    `random_weights` is a seed that takes the place of its weights.

    In a batch, `ids` and `targets` are [batch, tokens]. A target is the token that should follow
    the id in the same place, or -100 to leave that place out of the loss.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Spec,
        learning_rate: float = 1e-3,
        *,
        trainable: str | Iterable[str] = "*",
        random_weights: int | None = None,
        threads: int | None = None,
    ) -> None:
        self.learning_rate = _checked_rate(learning_rate)
        """It may be changed between steps, to follow a schedule."""
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
            raise LoweringError(f"threads ({threads!r}) is not a whole number from 1 to 1024")
        threads = threads or _usable_cores()
        opened, self.spec = open_source(source)
        self._text = opened.text()
        shapes = self.spec.weight_shapes()
        names = {name: name for name in shapes}
        if opened.tensors and random_weights is None:
            tensors = opened.tensors(self.spec)
            opened = replace(opened, tensors=lambda spec: tensors)
            names = {name: tensors.stored_name(name) for name in shapes}
        weights = source_weights(opened, self.spec, random_weights)
        self._trained = _matching(names, trainable)

        trained = {name: shapes[name] for name in self._trained}
        _check_memory(self.spec, sum(map(math.prod, trained.values())))
        flat_weights, views = _flat(trained)
        flat_gradient, self._gradients = _flat(trained)
        _, frozen = _flat({name: shapes[name] for name in shapes if name not in trained})
        self._weights = views | frozen
        for name, weight in weights.items():
            start = 0
            for piece in weight.pieces():
                self._weights[name][start : start + len(piece)] = piece
                start += len(piece)
        model = training_graph(self.spec, weights, list(trained))
        self._backpropagation = Backpropagation(model, self._weights, self._gradients, threads)
        self._adam = Adam(flat_weights, flat_gradient, threads)

    def gradients(
        self, ids: ArrayLike, targets: ArrayLike
    ) -> tuple[float, dict[str, NDArray[np.float32]]]:
        """The mean cross-entropy, and its unclipped gradient for each trainable tensor."""
        loss = self._backpropagation.run(batch_inputs(self.spec, ids, targets))
        return loss, {self._trained[name]: view.copy() for name, view in self._gradients.items()}

    def step(self, ids: ArrayLike, targets: ArrayLike) -> float:
        """Update the weights once, and return the loss from before the update."""
        learning_rate = _checked_rate(self.learning_rate)
        loss = self._backpropagation.run(batch_inputs(self.spec, ids, targets))
        if not math.isfinite(loss):
            raise LoweringError(f"the loss is {loss}, so the weights are unchanged")
        self._adam.update(learning_rate)
        return loss

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a checkpoint that `export` reads, in a folder that is new or empty."""
        write_checkpoint(Path(folder), self.spec, self._weights, self._text)
        return Path(folder)


def _checked_rate(rate: object) -> float:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
        raise LoweringError(f"learning_rate ({rate!r}) is not a finite number from 0")
    return float(rate)


def _matching(names: Mapping[str, str], trainable: object) -> dict[str, str]:
    """Those of `names`, from the Spec's to the source's, that some pattern matches."""
    several = isinstance(trainable, Iterable) and not isinstance(trainable, str)
    patterns = list(trainable) if several else [trainable]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise LoweringError(f"trainable ({trainable!r}) is not a pattern or a list of patterns")
    stored = list(names.values())
    refuse(
        "trainable",
        (
            f"{pattern!r} matches no tensor; a pattern covers a whole name, such as {stored[1]}, "
            "with * for any text"
            for pattern in patterns
            if not any(fnmatchcase(name, pattern) for name in stored)
        ),
    )
    return {
        ours: theirs
        for ours, theirs in names.items()
        if any(fnmatchcase(theirs, pattern) for pattern in patterns)
    }


def _check_memory(spec: Spec, trained_count: int) -> None:
    """A trained number also has a gradient and two moments."""
    needed = FLOAT32.itemsize * (spec.parameter_count() + 3 * trained_count)
    if needed > (available := psutil.virtual_memory().available):
        raise LoweringError(
            f"training needs at least {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB "
            "is available; `trainable` can freeze tensors, which then need a quarter as much"
        )


def _flat(
    shapes: Mapping[str, tuple[int, ...]],
) -> tuple[NDArray[np.float32], dict[str, NDArray[np.float32]]]:
    """One array, and a view of it in each shape."""
    ends = np.cumsum([0, *map(math.prod, shapes.values())])
    flat = np.zeros(ends[-1], np.float32)
    spans = zip(shapes.items(), ends, ends[1:], strict=False)
    return flat, {name: flat[start:end].reshape(shape) for (name, shape), start, end in spans}
