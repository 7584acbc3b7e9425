"""The token loops: one sequence with speculation, and prompts that run together."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from lowering.errors import LoweringError
from lowering.runtime.draft import Draft
from lowering.runtime.drafting import Drafter
from lowering.runtime.engine import Engine
from lowering.runtime.reply import FinishReason, Tokens
from lowering.runtime.sampling import Sampler, Sampling
from lowering.runtime.sequence import Sequence, grouped_sequences, next_logits
from lowering.runtime.speculation import Speculator
from lowering.runtime.token_ids import shared_length

_MOST_SHARED_STEPS = 32  # a reply may end long before its limit


@dataclass(frozen=True)
class Generation:
    max_new_tokens: int
    sampling: Sampling
    seed: int | None
    guess: bool
    end_tokens: Collection[int]
    maximum_context: int
    draft: Draft | None = None

    def __post_init__(self) -> None:
        for name, number in (("max_new_tokens", self.max_new_tokens), ("seed", self.seed or 0)):
            if not isinstance(number, Integral) or number < 0:
                raise LoweringError(f"{name} ({number!r}) is not a whole number from 0")

    def room(self, prompt_length: int) -> int:
        """Return how many tokens may follow a prompt."""
        if prompt_length >= self.maximum_context:
            raise LoweringError(
                f"a prompt of {prompt_length} tokens leaves no room in the model's context of "
                f"{self.maximum_context}"
            )
        return min(self.max_new_tokens, self.maximum_context - prompt_length)

    def continue_sequence(self, sequence: Sequence, prompt: list[int]) -> Tokens:
        """Yield the new tokens, less the end token. What `sequence` holds is not run again.

        Every token is picked from the model's own logits, and a guess only decides whether the
        next row of logits can be used. So speculation changes nothing but the speed.
        """
        room = self.room(len(prompt))
        sequence.rewind(shared_length(sequence.ids, prompt[:-1]))
        sampler = self._sampler(prompt)
        speculator = (
            Drafter(self.draft, sequence, prompt, sampler, self.end_tokens)
            if self.draft
            else Speculator(prompt)
        )
        with speculator.running():
            rows, guesses = sequence.feed(prompt[len(sequence) :])[None], list[int]()
        while room:
            for right, logits in enumerate(rows):
                token = sampler.pick(logits)
                if token in self.end_tokens:
                    return "stop"
                with sequence.left_alone():
                    yield token
                room -= 1
                speculator.append(token)
                if guesses[right : right + 1] != [token]:
                    break
            speculator.settle(len(guesses), right)
            sequence.rewind(len(sequence) - len(guesses) + right)
            if room:
                guesses = (
                    speculator.guess(min(room - 1, _before_switch(sequence))) if self.guess else []
                )
                with speculator.running():
                    rows = sequence.score([token, *guesses])
        return self._limit(prompt)

    def continue_prompts(self, engine: Engine, prompts: list[list[int]]) -> list[Tokens]:
        """Return each prompt's new tokens.

        With a seed, a prompt draws as it would alone, and each further copy of it draws anew.
        """
        if self.draft:
            raise LoweringError(
                "a list of prompts runs as a batch, which cannot use the session's draft; give "
                "the prompts one at a time, or pass guess=False"
            )
        copies, rows = Counter[tuple[int, ...]](), []
        for prompt in prompts:
            sampler = self._sampler(prompt, copies[tuple(prompt)])
            rows.append(_Row(prompt, self.room(len(prompt)), sampler, [], self._limit(prompt)))
            copies[tuple(prompt)] += 1
        # Each step that a row shares saves more time than a token of padding takes.
        free_padding = min(self.max_new_tokens, _MOST_SHARED_STEPS)
        for group, sequences in grouped_sequences(engine, list(map(len, prompts)), free_padding):
            running = {sequences.pop(0): rows[index] for index in group}
            while running and self.max_new_tokens:
                running = self._step(running)
        return [row.replay() for row in rows]

    def _step(self, running: "dict[Sequence, _Row]") -> "dict[Sequence, _Row]":
        """Add a token to each row, and return those that go on. The others' caches are dropped."""
        ids = (row.tokens[-1:] or row.prompt for row in running.values())
        going_on, all_logits = {}, next_logits(list(running), ids)
        for (sequence, row), logits in zip(running.items(), all_logits, strict=True):
            if (token := row.sampler.pick(logits)) in self.end_tokens:
                row.finish_reason = "stop"
                continue
            row.tokens.append(token)
            if len(row.tokens) < row.room:
                going_on[sequence] = row
        return going_on

    def _sampler(self, prompt: list[int], copy: int = 0) -> Sampler:
        seed = np.random.SeedSequence(self.seed, spawn_key=(copy,) if copy else ())
        return Sampler(self.sampling, seed, prompt)

    def _limit(self, prompt: list[int]) -> FinishReason:
        """Return the limit that ends a reply if no end token does."""
        return "length" if len(prompt) + self.max_new_tokens <= self.maximum_context else "context"


def _before_switch(sequence: Sequence) -> int:
    """Count the guesses that fit after one more token, if the run must keep its rotary angles."""
    interface = sequence.engine.interface
    left = (interface.rope_switch or 0) - len(sequence) - 1
    return left if left >= 0 else interface.maximum_context


@dataclass
class _Row:
    prompt: list[int]
    room: int
    sampler: Sampler
    tokens: list[int]
    finish_reason: FinishReason

    def replay(self) -> Tokens:
        yield from self.tokens
        return self.finish_reason
