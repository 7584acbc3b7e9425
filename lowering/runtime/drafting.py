"""Guessing one reply's tokens with a draft model, for as far as its ledger says that it pays."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from lowering.runtime.draft import Draft, Reading
from lowering.runtime.draft_ledger import Stopwatch
from lowering.runtime.sampling import Sampler
from lowering.runtime.sequence import Sequence
from lowering.runtime.speculation import MOST_GUESSES, Speculator
from lowering.runtime.token_ids import shared_length

_LONG_REPEAT = 6  # this many guesses from a repeat are likely to beat the draft's
_TAIL_TOKENS = 128  # what the draft reads of a text that it cannot afford to read whole
_READING_SHARE = 0.2  # of the steps left, which is the most that reading is likely to win back
_MOST_STEPS_LEFT = 128  # a reply may end long before its limit


class Drafter(Speculator):
    """Guesses from a long repeat if there is one, and otherwise with the draft where that pays."""

    def __init__(
        self,
        draft: Draft,
        sequence: Sequence,
        prompt: list[int],
        sampler: Sampler,
        end_tokens: Collection[int],
    ) -> None:
        super().__init__(prompt)
        self._ledger, self._costs = draft.ledger, draft.ledger.costs
        self._sampler, self._end_tokens = sampler, end_tokens
        self._rows, self._interface = (
            sequence.engine.interface.vocabulary_size,
            draft.engine.interface,
        )
        self._reading = draft.readings.setdefault(sequence, Reading(Sequence(draft.engine)))
        self._agreed = 0
        """How many of the tokens that the draft holds are known to be the text's."""
        self._start: int | None = None
        """The text's length at the last guess. None while the prompt is run."""
        self._repeated: list[int] = []
        self._drafted: list[tuple[int, float]] = []
        """The draft's last tokens with their confidences, whether or not they were checked."""
        self._guessed, self._spent = 0, 0.0

    def guess(self, most: int) -> list[int]:
        self._start, self._drafted, self._spent = len(self._tokens), [], 0
        self._repeated = guesses = super().guess(most)
        if len(guesses) < _LONG_REPEAT and not self._costs.needs_step:
            drafted = self._draft(most)
            guesses = guesses if drafted == guesses[: len(drafted)] else drafted
        self._guessed = len(guesses)
        return guesses

    @contextmanager
    def running(self) -> Iterator[None]:
        watch = Stopwatch()
        yield
        self._ledger.allow(seconds := watch.seconds())
        if self._start is None:
            return
        added = self._costs.note_run(self._guessed, seconds)
        if self._guessed > len(self._repeated):  # the repeat's guesses are on its own account
            self._ledger.book(len(self._repeated) * self._costs.guess - added)
        self._spent += added

    def settle(self, guessed: int, right: int) -> None:
        """Credit the draft with the right guesses that the repeat would not have made."""
        if self._start is None:
            return
        written = self._tokens[self._start :]
        repeated_right = shared_length(self._repeated, written)
        super().settle(len(self._repeated), repeated_right)
        self._ledger.book(right - repeated_right)
        self._ledger.note_pace(1 + self._spent, len(written))
        for (token, confidence), true in zip(self._drafted, written, strict=False):
            self._ledger.note_guess(confidence, token == true)
            if token != true:
                break

    def _draft(self, tokens_left: int) -> list[int]:
        """Return the draft's guesses, which are none if it would not pay or cannot be afforded."""
        ledger, costs, length = self._ledger, self._costs, len(self._tokens)
        most = min(tokens_left, MOST_GUESSES, self._interface.maximum_context - length)
        if most <= 0:
            return []
        budget, each = ledger.spendable(tokens_left), costs.draft_run(1, length) + costs.guess
        worth = each + _READING_SHARE * min(tokens_left, _MOST_STEPS_LEFT)
        if not ledger.pays(ledger.chance(), each):
            if not ledger.probe_is_due():
                return []
            worth = min(worth, each + costs.draft_run(_TAIL_TOKENS, _TAIL_TOKENS))
        if not (unread := self._unread(min(budget, worth) - costs.guess)):
            return []
        guesses, chance = list[int](), 1.0
        while True:
            token, confidence = self._foresee(unread, guesses)
            chance *= ledger.chance(confidence)
            # An end token is not worth checking, as nothing is picked from the row after it.
            if token in self._end_tokens or not ledger.pays(chance, costs.guess):
                return guesses
            guesses.append(token)
            staked, unread = self._spent + len(guesses) * costs.guess + each, [token]
            if len(guesses) == most or staked > budget:
                return guesses
            if not ledger.pays(chance * ledger.chance(), each):
                return guesses

    def _unread(self, budget: float) -> list[int]:
        """Take the draft back to where it left the text, and return what it has to read from there.

        That is the whole text, or what follows its last reading, or only the end, whichever is the
        first to fit the budget. If none does, nothing is returned.
        """
        reading, sequence, agreed = self._reading, self._reading.sequence, self._agreed
        if reading.skipped > (most_skipped := max(len(self._tokens) - _TAIL_TOKENS, 0)):
            reading.skipped = most_skipped
        text = self._text(reading.skipped)
        agreed += shared_length(sequence.ids[agreed:], text[agreed:-1])
        sequence.rewind(agreed)
        self._agreed = agreed
        for skipped in (0, reading.skipped, most_skipped):
            length, goes_on = len(self._tokens) - skipped, skipped == reading.skipped
            if self._costs.draft_run(length - goes_on * sequence.cached, length) <= budget:
                if not goes_on:
                    sequence.rewind(0)
                    reading.skipped, text, self._agreed = skipped, self._text(skipped), 0
                return text[len(sequence) :]
        return []

    def _text(self, skipped: int) -> list[int]:
        return self._tokens[:1] + self._tokens[1 + skipped :]

    def _foresee(self, unread: list[int], guesses: list[int]) -> tuple[int, float]:
        """Run the draft for one more token, and charge the time to the ledger at once."""
        watch, sequence = Stopwatch(), self._reading.sequence
        count = len(sequence) - sequence.cached + len(unread)
        # A row of padding that only the large model has is no text, so any token can stand for it.
        last_row = self._interface.vocabulary_size - 1
        logits = sequence.feed([min(token, last_row) for token in unread])
        if not guesses:
            self._agreed = len(sequence)
        self._drafted.append(self._sampler.foresee(_resized(logits, self._rows), guesses))
        self._costs.note_draft_run(count, len(sequence), seconds := watch.seconds())
        self._ledger.book(-(steps := self._costs.in_steps(seconds)))
        self._spent += steps
        return self._drafted[-1]


def _resized(logits: NDArray[np.float32], rows: int) -> NDArray[np.float32]:
    """Fit a draft's logits to the large model's vocabulary, which may have other padding."""
    if logits.size >= rows:
        return logits[:rows]
    return np.pad(logits, (0, rows - logits.size), constant_values=np.finfo(np.float32).min)
