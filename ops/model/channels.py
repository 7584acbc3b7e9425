"""Small ops on a token's channels: a soft cap, and taking some of them."""

from numpy.random import Generator

from lowering.ops.record import Case, Op, Tensor, Type, op, require
from lowering.ops.samples import activations, size
from lowering.ops.traits import PER_TOKEN, free, per_channel


def SoftCap(x: Tensor, cap: float) -> Tensor:
    """Bend the values so that none passes `cap` either way. Small ones hardly change."""
    return op.Tanh(x / cap) * cap


def SoftCapGradient(d: Tensor, x: Tensor, cap: float) -> Tensor:
    share = op.Tanh(op.Reshape(x, op.Shape(d)) / cap)
    return d * (1.0 - share * share)


def _soft_cap_sample(random: Generator) -> Case:
    return Case([3 * activations(random, size(random, 300))], {"cap": random.uniform(1, 9)})


def Channels(x: Tensor, start: int, stop: int) -> Tensor:
    return op.Slice(x, op.Unsqueeze(start, [0]), op.Unsqueeze(stop, [0]), [2])


def ChannelsGradient(d: Tensor, x: Tensor, start: int, stop: int) -> Tensor:
    around = op.Concat(op.Unsqueeze(start, [0]), op.Shape(x, start=2) - stop, axis=0)
    return op.Pad(d, around, None, [2])


def _channels_rule(x: Type, start: int, stop: int) -> Type:
    require(len(x.shape) == 3 and 0 <= start < stop <= x.width, "some of x's channels")
    return x.with_width(stop - start)


def _channels_sample(random: Generator) -> Case:
    start, count, rest = (size(random, 40) for _ in range(3))
    x = activations(random, start + count + rest - 2)
    return Case([x], {"start": start - 1, "stop": start + count - 1})


SOFT_CAP = Op(
    SoftCap,
    lambda x, cap: x,
    _soft_cap_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=per_channel(3),
    gradient=SoftCapGradient,
)
CHANNELS = Op(
    Channels,
    _channels_rule,
    _channels_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=free,
    gradient=ChannelsGradient,
)
