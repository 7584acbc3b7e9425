"""Tune any model that can be exported."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowering.errors import LoweringError
from lowering.machine import thread_count
from lowering.model.spec import BaseSpec
from lowering.paths import user_path
from lowering.readers.loading import open_source, source_weights
from lowering.runtime.forking import fork_safe
from lowering.training.adam import Adam
from lowering.training.backpropagation import Backpropagation
from lowering.training.batch import batch_inputs
from lowering.training.checkpoint import write_checkpoint
from lowering.training.graph import training_graph
from lowering.training.parameters import load_parameters
from lowering.training.patterns import matching

# Random weights have far to go. At their rate, a trained model forgets within a few steps.
_RATE_FROM_SCRATCH, _RATE_FOR_TUNING = 1e-3, 2e-5


class Trainer:
    """A model's weights in float32, and Adam's state for those that are trained.

    `trainable` is one or more shell-style patterns of the source's tensor names, and
    `random_weights` is a seed that takes the place of its weights. `revision` is a branch, tag or
    commit of a source on the hub.

    In a batch, `ids` and `targets` are [batch, tokens]. A target is the token that should follow
    the id in the same place, or -100 to leave that place out of the loss.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | BaseSpec,
        learning_rate: float | None = None,
        *,
        trainable: str | Iterable[str] = "*",
        random_weights: int | None = None,
        revision: str | None = None,
        threads: int | None = None,
    ) -> None:
        if learning_rate is None:
            learning_rate = _RATE_FOR_TUNING if random_weights is None else _RATE_FROM_SCRATCH
        self.learning_rate = _checked_rate(learning_rate)
        """It may be changed between steps, to follow a schedule."""
        threads = thread_count(threads)
        opened, self.spec = open_source(source, revision=revision)
        self._text = opened.text()
        decoder = self.spec.decoder()
        names = {name: name for name in decoder.parameters}
        if opened.tensors and random_weights is None:
            tensors = opened.tensors(self.spec)
            opened = replace(opened, tensors=lambda spec: tensors)
            names = {name: tensors.stored_name(name) for name in names}
        weights = source_weights(opened, self.spec, random_weights)
        self._trained = matching(names, trainable)

        self._parameters = parameters = load_parameters(weights, self._trained)
        model = training_graph(decoder, weights, list(self._trained))
        opened.close()
        self._backpropagation = fork_safe(
            partial(Backpropagation, model, parameters, threads), threads
        )
        self._adam = Adam(parameters.flat_trained, parameters.flat_gradient, threads)

    def gradients(
        self, ids: ArrayLike, targets: ArrayLike
    ) -> tuple[float, dict[str, NDArray[np.float32]]]:
        """The mean cross-entropy, and its unclipped gradient for each trainable tensor."""
        self._adam.finish()
        loss = self._backpropagation.run(batch_inputs(self.spec, ids, targets))
        parts = defaultdict(list)  # a file may keep several of our weights in one tensor
        for name, stored in self._trained.items():
            parts[stored].append(self._parameters.gradients[name])
        return loss, {stored: np.concatenate(rows) for stored, rows in parts.items()}

    def step(self, ids: ArrayLike, targets: ArrayLike) -> float:
        """Update the weights once, and return the loss from before the update."""
        learning_rate = _checked_rate(self.learning_rate)
        self._adam.finish()
        loss = self._backpropagation.run(batch_inputs(self.spec, ids, targets))
        if not math.isfinite(loss):
            raise LoweringError(f"the loss is {loss}, so the weights are unchanged")
        self._adam.update(learning_rate)
        return loss

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a checkpoint that `export` reads, in a folder that is new or empty."""
        self._adam.finish()
        write_checkpoint(path := user_path(folder), self.spec, self._parameters.weights, self._text)
        return path


def _checked_rate(rate: object) -> float:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
        raise LoweringError(f"learning_rate ({rate!r}) is not a finite number from 0")
    return float(rate)
