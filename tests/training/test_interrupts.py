"""Wherever a step is interrupted, the trainer is as before the step or as after it."""

import dataclasses
import threading
from concurrent import futures

import numpy as np
import pytest
from interrupts import _OURS, at_every_line
from models import DENSE

from lowering import Trainer
from lowering.training import adam

SPEC = dataclasses.replace(DENSE, block_count=1)
IDS, TARGETS = np.random.default_rng(0).integers(97, size=(2, 1, 8))


def test_an_interrupt_at_any_line_leaves_a_whole_step_or_none(monkeypatch):
    monkeypatch.setattr(adam, "_PIECE", 1 << 12)
    trainer = Trainer(SPEC, random_weights=0, threads=2)
    twin = Trainer(SPEC, random_weights=0, threads=2)
    files = _OURS, threading.__file__, futures.__path__[0]
    outcomes = set()

    def loss(of):
        return of.gradients(IDS, TARGETS)[0]

    def in_step():
        """Return the trainer once its twin, which is never interrupted, has caught up with it."""
        if stepped := loss(trainer) != loss(twin):
            twin.step(IDS, TARGETS)
        outcomes.add(stepped)
        # A moment or a count that was out of step would show in the weights after the next step.
        assert loss(trainer) == loss(twin)
        return trainer

    trainer.learning_rate = twin.learning_rate = 1e-4
    for _ in at_every_line(in_step, lambda one: one.step(IDS, TARGETS), files=files):
        in_step()
    assert outcomes == {False, True}


def test_a_task_that_fails_is_reported_and_does_not_hang():
    def fail():
        raise MemoryError

    with pytest.raises(MemoryError):
        adam.Job([int, fail, int], 2).finish()
