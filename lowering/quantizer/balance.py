"""Balance a matrix's columns against its input's channels, before they are mixed.

After a rotation, the squared error is the weights' energy times the input's. Moving a factor from
one to the other changes no product, and that error is least when each channel's sides are equal.
"""

from collections.abc import Iterable

import numpy as np

from lowering.quantizer.groups import Floats, inverse

_RANGE = 1e12  # of energies, either side of the median


def channel_energies(x: Floats) -> Floats:
    """Give each channel's mean square, with every token counted alike.

    A text's first token can be a thousand times the others, and would be all that was seen.
    """
    lengths = np.einsum("tc,tc->t", x, x)
    energies: Floats = np.einsum("tc,tc,t->c", x, x, inverse(lengths))
    return energies


def balance_of(channels: Floats | None, columns: Iterable[Floats]) -> Floats:
    """Give what multiplies each channel of the input, and divides each column of its matrices.

    The arguments are mean squares: of the input's channels, and of each matrix's columns. A table
    that is only looked up has no input, and gets columns of one size.
    """
    # Each matrix counts by its median column, since one huge column would be most of the mean.
    weights = _relative(np.sum([_relative(one) for one in columns], axis=0))
    shares = np.ones_like(weights) if channels is None else _relative(channels) * weights
    # A channel that was quiet on the tokens that were tried may give a usual share on others.
    sizes = (weights**2 / (shares + np.median(shares))) ** 0.25
    # Without these signs, columns that are all alike would be mixed into one loud column.
    signs = np.random.default_rng(0).choice([-1, 1], len(sizes))
    balance: Floats = (sizes * signs).astype(np.float32)
    return balance


def _relative(energies: Floats) -> Floats:
    known = np.nan_to_num(energies).astype(np.float64)
    usual = np.median(known[known > 0]) if known.any() else 1
    relative: Floats = (known / usual).clip(1 / _RANGE, _RANGE)
    return relative
