"""What a session has learned of its draft: what it costs, how often it is right, what it has saved.

Costs are in steps, where a step is the time that the large model takes for one token. Threads share
a ledger with no lock, as an update that is lost changes only an estimate.
"""

from collections import deque
from statistics import median_low
from time import perf_counter

_ALLOWANCE = 0.03  # of the large model's own time
_MOST_ADVANCE_STEPS = 64  # whose allowance may be spent before they are taken
_MOST_CREDIT, _MOST_DEBT = 32, 16  # so that neither old gains nor a stalled process count for long
_RUNS_BETWEEN_STEPS, _RUNS_BETWEEN_PROBES = 32, 12
_ATTENTION_TOKENS = 2048  # a text of this length doubles a small model's time for each token
_LEAST_READING = 16  # a run of fewer tokens says little about the time for each
_GRADES = 8


class Stopwatch:
    def __init__(self) -> None:
        self._start = perf_counter()

    def seconds(self) -> float:
        return max(perf_counter() - self._start, 1e-9)


class _Ratio:
    """A ratio of two sums that start from a prior, and in which older terms count for less."""

    def __init__(self, prior: float, weight: float, memory: int) -> None:
        self.value, self._weight, self._decay = prior, weight, 1 - 1 / memory

    def add(self, amount: float, weight: float = 1) -> None:
        total = self._weight * self._decay + weight
        self.value, self._weight = self.value + (amount - self.value * weight) / total, total


class Costs:
    """The measured times of both models. Medians and limits keep a stalled run from counting."""

    def __init__(self) -> None:
        self._steps = deque[float](maxlen=3)
        self._draft_steps = deque[float](maxlen=7)
        self._draft_tokens = deque[float](maxlen=3)
        self._guess = _Ratio(0.05, weight=8, memory=32)
        self._runs_since_step = 0

    @property
    def needs_step(self) -> bool:
        """Whether a run with no guesses is due, as the measure of all the other costs."""
        return len(self._steps) < 2 or self._runs_since_step >= _RUNS_BETWEEN_STEPS

    @property
    def guess(self) -> float:
        """What one more token adds to a run of the large model."""
        return max(self._guess.value, 0.01)

    def in_steps(self, seconds: float) -> float:
        return seconds / median_low(self._steps)

    def draft_run(self, tokens: int, length: int) -> float:
        """Estimate a run of the draft on the last `tokens` of a text of this length."""
        each = median_low(self._draft_tokens or self._draft_steps) * _slowdown(length)
        return self.in_steps(median_low(self._draft_steps) + (tokens - 1) * each)

    def note_draft_run(self, tokens: int, length: int, seconds: float) -> None:
        if tokens <= 2:
            self._draft_steps.append(seconds)
        elif tokens >= _LEAST_READING:
            self._draft_tokens.append(seconds / tokens / _slowdown(length))

    def note_run(self, guesses: int, seconds: float) -> float:
        """Record a run of the large model, and return what its guesses added to it."""
        if not guesses:
            self._steps.append(seconds)
            self._runs_since_step = 0
        if not (guesses and self._steps):
            return 0
        self._runs_since_step += 1
        added = min(self.in_steps(seconds) - 1, 2 * guesses)
        self._guess.add(added, guesses)
        return added


class Ledger:
    def __init__(self) -> None:
        self.costs = Costs()
        self._accepted = _Ratio(0.6, weight=2, memory=24)
        self._grades = [_Ratio(0.3 + 0.65 * i / (_GRADES - 1), 3, 48) for i in range(_GRADES)]
        """The share of guesses that is accepted, for each range of the draft's confidence."""
        self._pace = _Ratio(0.7, weight=8, memory=32)
        """The steps that each token has lately cost, which is what a right guess saves."""
        self._credit, self._unconverted_seconds = 0.0, 0.0
        self._idle_runs = 0

    def spendable(self, tokens_left: int) -> float:
        """Return how many steps may be staked on the draft now."""
        seconds, self._unconverted_seconds = self._unconverted_seconds, 0
        self.book(self.costs.in_steps(seconds))
        return self._credit + _ALLOWANCE * min(tokens_left, _MOST_ADVANCE_STEPS)

    def allow(self, seconds: float) -> None:
        """Add the allowance for time that the large model has taken."""
        self._unconverted_seconds += _ALLOWANCE * seconds

    def book(self, gain: float) -> None:
        self._credit = min(max(self._credit + gain, -_MOST_DEBT), _MOST_CREDIT)

    def chance(self, confidence: float | None = None) -> float:
        """Estimate whether a guess will be accepted. One not yet made has no confidence."""
        return (self._accepted if confidence is None else self._grade(confidence)).value

    def pays(self, chance: float, cost: float) -> bool:
        """Say whether a token that has this chance of being accepted is worth its cost."""
        return chance * min(self._pace.value, 1) > cost

    def probe_is_due(self) -> bool:
        """Count a run for which drafting seems not to pay, and say whether to try all the same."""
        self._idle_runs += 1
        return self._idle_runs % _RUNS_BETWEEN_PROBES == 0

    def note_guess(self, confidence: float, accepted: bool) -> None:
        self._accepted.add(accepted)
        self._grade(confidence).add(accepted)

    def note_pace(self, steps: float, tokens: int) -> None:
        self._pace.add(min(steps, 2 * tokens), tokens)

    def _grade(self, confidence: float) -> _Ratio:
        return self._grades[min(int(confidence * _GRADES), _GRADES - 1)]


def _slowdown(length: int) -> float:
    return 1 + length / _ATTENTION_TOKENS
