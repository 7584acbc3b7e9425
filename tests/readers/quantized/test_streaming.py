import weakref

import numpy as np

from lowering.readers.quantized.coded import Coded, Groups, in_order
from lowering.readers.quantized.streaming import OpenMatrices, lazy_weight


def watched_weights(count):
    """Make weights, and a list with a weak reference for each time that one's codes are read."""
    opened, matrices = [], OpenMatrices()

    def open_codes():
        codes = np.ones((8, 32), np.uint8)
        opened.append(weakref.ref(codes))
        return lambda start, stop: codes[start:stop]

    def coded():
        groups = Groups(np.ones((8, 1), np.float32), np.zeros((8, 1), np.uint8), in_order(32, 32))
        return Coded((8, 32), 4, lambda: groups, open_codes)

    return [lazy_weight(coded(), matrices) for _ in range(count)], opened


def test_matrices_that_stream_side_by_side_are_read_once_and_then_let_go():
    weights, opened = watched_weights(8)
    assert opened == []
    for row in range(8):
        for weight in weights:
            weight.rows(row, row + 1)
    assert [codes() for codes in opened] == [None] * 8


def test_matrices_that_are_left_half_read_do_not_pile_up():
    weights, opened = watched_weights(100)
    for weight in weights:
        weight.rows(0, 1)
    assert sum(codes() is not None for codes in opened) < 20
