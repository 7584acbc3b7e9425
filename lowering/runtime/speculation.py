"""Speculative decoding: guess the next tokens from repeats, so that one pass can check several.

Each guess makes its pass a little slower, and each right one saves a whole pass. The speculator
keeps an account of both, in passes, and never stakes more than it has won plus a small allowance.
So where guesses miss, the loss is at most that allowance.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

MOST_GUESSES = 16  # as many as a ring can take back, and as the kernels treat as a step
_KEY_TOKENS = 2
_LONGEST_MATCH = 2 * MOST_GUESSES
_COST = 0.3  # of one more token in a pass, at its worst
_ALLOWANCE = 0.02  # for each token
_MOST_CREDIT = 2 * MOST_GUESSES * _COST


class Speculator:
    """Guesses the next tokens of one text from its repeats."""

    def __init__(self, context: Iterable[int]) -> None:
        self._tokens = list(context)
        keys = zip(*(self._tokens[i:-1] for i in range(_KEY_TOKENS)), strict=False)
        self._followed_at = {key: place for place, key in enumerate(keys, _KEY_TOKENS)}
        """For each run of tokens, the place of what came after it last time."""
        self._source = 0  # the place that the text seems to be copying from
        self._matched = 0  # for how many tokens it has agreed with that place
        self._credit = _COST

    def append(self, token: int) -> None:
        tokens = self._tokens
        self._followed_at[tuple(tokens[-_KEY_TOKENS:])] = len(tokens)
        self._credit = min(self._credit + _ALLOWANCE, _MOST_CREDIT)
        tokens.append(token)
        if self._matched and tokens[self._source] == token:
            self._source, self._matched = self._source + 1, self._matched + 1
            return
        self._source, self._matched = self._followed_at.get(tuple(tokens[-_KEY_TOKENS:]), 0), 0
        while (
            self._matched < min(self._source, _LONGEST_MATCH)
            and tokens[self._source - 1 - self._matched] == tokens[-1 - self._matched]
        ):
            self._matched += 1

    def guess(self, most: int) -> list[int]:
        """Return up to `most` guesses: the longer a repeat has run, the more of them."""
        count = min(most, MOST_GUESSES, self._matched - _KEY_TOKENS, int(self._credit / _COST))
        return self._tokens[self._source : self._source + max(count, 0)]

    def running(self) -> AbstractContextManager[None]:
        """Surround each pass of the model, for a speculator that needs to time them."""
        return nullcontext()

    def settle(self, guessed: int, right: int) -> None:
        self._credit += right - guessed * _COST
