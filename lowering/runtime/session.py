"""An export, ready to score tokens and write text."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowering.passes.errors import LoweringError
from lowering.runtime.batch import Batch
from lowering.runtime.engine import load_engine
from lowering.runtime.generation import Generation
from lowering.runtime.sampling import Sampling
from lowering.runtime.sequence import Sequence
from lowering.runtime.token_ids import padded, rectangle
from lowering.text.chat import ChatTemplate, load_chat_template
from lowering.text.tokenizer import Tokenizer, load_tokenizer


class Options(TypedDict, total=False):
    """What every method that writes text takes, beside `max_new_tokens` and `temperature`."""

    top_k: int | None
    top_p: float
    seed: int | None
    guess: bool


class Session:
    """Many threads may share one session. Each call, and each sequence, has its own cache."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        provider: str | None = "cpu",
        threads: int | None = None,
        kernels: bool = True,
    ) -> None:
        self.engine = load_engine(Path(folder), provider, threads, kernels)
        self.spec = self.engine.manifest.spec

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.engine.folder)

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return load_chat_template(self.engine.folder)

    def logits(
        self, ids: Iterable[ArrayLike], attention_mask: ArrayLike | None = None
    ) -> NDArray[np.float32]:
        """[batch, tokens] -> [batch, tokens, vocabulary].

        Shorter rows are padded on the left. For rows that are padded already, `attention_mask` is 0
        on the padding. The logits of padding mean nothing.
        """
        if attention_mask is None:
            rows, mask = padded(ids, self.spec.vocabulary_size)
            return Batch(self.engine, len(rows)).feed(rows, mask, scored=rows.shape[1])
        rows, real = rectangle(ids), rectangle(attention_mask) != 0
        if real.shape != rows.shape:
            raise LoweringError(
                f"attention_mask has shape {list(real.shape)}, and ids {list(rows.shape)}"
            )
        scored = self.logits([row[kept] for row, kept in zip(rows, real, strict=True)])
        logits = np.zeros((*rows.shape, scored.shape[2]), np.float32)
        for row, kept, result in zip(logits, real, scored, strict=True):
            row[kept] = result[-kept.sum() :]
        return logits

    def sequence(self) -> Sequence:
        return Sequence(self.engine)

    @overload
    def generate(
        self,
        prompt: str,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        **options: Unpack[Options],
    ) -> str: ...

    @overload
    def generate(
        self,
        prompt: list[str],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        **options: Unpack[Options],
    ) -> list[str]: ...

    def generate(
        self,
        prompt: str | list[str],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        **options: Unpack[Options],
    ) -> str | list[str]:
        """The text that follows the prompt, or each prompt of a list, with no chat template."""
        if isinstance(prompt, str):
            return "".join(self.stream(prompt, max_new_tokens, temperature, **options))
        prompts = list(map(self._encode, prompt))
        ids, mask = padded(prompts, self.spec.vocabulary_size)
        generation = self._generation(max_new_tokens, temperature, **options)
        results = generation.continue_batch(Batch(self.engine, len(prompts)), ids, mask)
        return ["".join(self._text(*row)) for row in zip(prompts, results, strict=True)]

    def stream(
        self,
        prompt: str,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        **options: Unpack[Options],
    ) -> Iterator[str]:
        """As `generate`, in pieces as they are written. No piece ends inside a character."""
        ids = self._encode(prompt)
        generation = self._generation(max_new_tokens, temperature, **options)
        return self._text(ids, generation.continue_sequence(self.sequence(), ids))

    def chat(
        self,
        messages: list[Mapping[str, str]],
        max_new_tokens: int = 1024,
        temperature: float = 0.0,
        sequence: Sequence | None = None,
        **options: Unpack[Options],
    ) -> Iterator[str]:
        """The assistant's next turn, in pieces. Each message has a `role` and a `content`.

        Pass the same `sequence` at each turn, and the earlier turns are not run again.
        """
        if self.chat_template is None:
            raise LoweringError(f"{self.engine.folder} has no chat template")
        ids = self.tokenizer.encode(self.chat_template.render(messages), add_special_tokens=False)
        generation = self._generation(max_new_tokens, temperature, **options)
        sequence = self.sequence() if sequence is None else sequence
        if sequence.engine is not self.engine:
            raise LoweringError("the sequence belongs to another session")
        # A reply is a text of its own, so it starts without SentencePiece's leading space.
        return self._text([], generation.continue_sequence(sequence, ids))

    def _encode(self, prompt: str) -> list[int]:
        if not isinstance(prompt, str):
            raise LoweringError(f"a prompt is text, not {type(prompt).__name__}")
        if not prompt:
            raise LoweringError("the prompt is empty")
        return self.tokenizer.encode(prompt)

    def _generation(
        self,
        max_new_tokens: int,
        temperature: float,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        guess: bool = True,
    ) -> Generation:
        sampling, ends = Sampling(temperature, top_k, top_p), self.engine.manifest.end_tokens
        # Only our own products give a token the same logits whether or not guesses come with it.
        guess = guess and self.engine.kernels and self.engine.target.panels
        return Generation(max_new_tokens, sampling, seed, guess, ends, self.spec.maximum_context)

    def _text(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        text = self.tokenizer.stream(prompt)
        yield from filter(None, map(text.push, tokens))
        yield from filter(None, [text.finish()])
