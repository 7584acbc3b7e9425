"""The token loops: one sequence with guessing, and a left-padded batch."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from lowering.passes.errors import LoweringError
from lowering.runtime.batch import Batch
from lowering.runtime.guessing import Guesser
from lowering.runtime.sampling import Sampling
from lowering.runtime.sequence import Sequence


@dataclass(frozen=True)
class Generation:
    max_new_tokens: int
    sampling: Sampling
    seed: int | None
    guess: bool
    end_tokens: Collection[int]
    maximum_context: int

    def __post_init__(self) -> None:
        for name, number in (("max_new_tokens", self.max_new_tokens), ("seed", self.seed or 0)):
            if not isinstance(number, Integral) or number < 0:
                raise LoweringError(f"{name} ({number!r}) is not a whole number from 0")

    def room(self, prompt_length: int) -> int:
        """How many tokens may follow a prompt."""
        if prompt_length >= self.maximum_context:
            raise LoweringError(
                f"a prompt of {prompt_length} tokens leaves no room in the model's context of "
                f"{self.maximum_context}"
            )
        return min(self.max_new_tokens, self.maximum_context - prompt_length)

    def continue_sequence(self, sequence: Sequence, prompt: list[int]) -> Iterator[int]:
        """The new tokens, less the end token. What `sequence` holds of the prompt is not run again.

        Every token is picked from the model's own logits, and a guess only decides whether the
        next row of logits can be used. So guessing changes nothing but the speed.
        """
        room = self.room(len(prompt))
        shared = zip(sequence.ids, prompt[:-1], strict=False)
        kept = next((i for i, (a, b) in enumerate(shared) if a != b), len(prompt[:-1]))
        sequence.rewind(min(kept, len(sequence)))
        rows, guesses = sequence.feed(prompt[len(sequence) :])[None], list[int]()
        random, guesser = np.random.default_rng(self.seed), Guesser(prompt)
        while room:
            for right, logits in enumerate(rows):
                token = self.sampling.pick(logits, random)
                if token in self.end_tokens:
                    return
                yield token
                room -= 1
                guesser.append(token)
                if guesses[right : right + 1] != [token]:
                    break
            guesser.settle(len(guesses), right)
            sequence.rewind(len(sequence) - len(guesses) + right)
            if room:
                guesses = guesser.guess(room - 1) if self.guess else []
                rows = sequence.score([token, *guesses])

    def continue_batch(
        self, batch: Batch, ids: NDArray[np.int64], mask: NDArray[np.int64]
    ) -> list[list[int]]:
        """Each row's new tokens. With a seed, a row draws as it would if it were alone."""
        rooms = [self.room(length) for length in mask.sum(axis=1)]
        randoms = [np.random.default_rng(self.seed) for _ in rooms]
        results: list[list[int]] = [[] for _ in rooms]
        running = list(range(len(rooms))) if self.max_new_tokens else []
        while running:
            going_on = []
            for place, logits in enumerate(batch.feed(ids, mask, scored=1)[:, 0]):
                row = running[place]
                token = self.sampling.pick(logits, randoms[row])
                if token not in self.end_tokens:
                    results[row].append(token)
                    if len(results[row]) < rooms[row]:
                        going_on.append(place)
            if 0 < len(going_on) < len(running):
                batch.keep_rows(going_on)
            running = [running[place] for place in going_on]
            ids = np.array([results[row][-1:] for row in running], np.int64)
            mask = np.ones_like(ids)
        return results
