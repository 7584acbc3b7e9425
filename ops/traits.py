"""What passes and tools know of an op without knowing the op: its reach and its cost."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class PerToken:
    """Each position of the outputs needs that position of the inputs, and no other."""


@dataclass(frozen=True)
class EveryToken:
    """The op needs every position of its inputs, so nothing before it can be trimmed."""


@dataclass(frozen=True)
class Window:
    """The op keeps some inputs in a ring, and reads as far back in it as its `window` attribute.

    A window of 0 reaches the start. The other inputs are read per token.
    """

    stored: tuple[str, ...]
    """The parameters whose positions go into the ring."""


Reach = PerToken | EveryToken | Window
PER_TOKEN, EVERY_TOKEN = PerToken(), EveryToken()


class Cost(NamedTuple):
    """The arithmetic for one token. A multiply-add counts as two operations."""

    fixed: int
    per_context_token: int = 0
    """What attention without a window adds for each token that it sees."""


def total(costs: Iterable[Cost | None]) -> Cost:
    """Add up the costs that are known."""
    known = [cost for cost in costs if cost is not None]
    return Cost(sum(c.fixed for c in known), sum(c.per_context_token for c in known))


def free(*_: Any, **__: Any) -> Cost:
    """The cost of an op that only moves values, or that runs once as the model loads."""
    return Cost(0)


def per_channel(operations: int) -> Callable[..., Cost]:
    """Make the cost of an op that does this much for each channel of its first input."""
    return lambda x, *_, **__: Cost(operations * x.width)


def attention_cost(query: Any, *_: Any, window: int = 0, **__: Any) -> Cost:
    """Count a multiply-add for each channel of the scores, and one for each of the result."""
    return Cost(4 * query.width * window) if window > 0 else Cost(0, 4 * query.width)
