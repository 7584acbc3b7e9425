"""An export, ready to score tokens and write text."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowering.errors import LoweringError
from lowering.paths import user_path
from lowering.runtime.draft import load_draft
from lowering.runtime.engine import load_engine
from lowering.runtime.generation import Generation
from lowering.runtime.options import Options, read_options
from lowering.runtime.reply import Reply, ReplyStream, Tokens, whole
from lowering.runtime.sequence import Sequence, feed_together, grouped_sequences
from lowering.runtime.token_ids import checked_rows, rectangle
from lowering.storage.integrity import open_export, refuse_if_replaced
from lowering.text.chat import ChatTemplate, load_chat_template
from lowering.text.sampling_defaults import read_sampling_defaults
from lowering.text.tokenizer import Tokenizer, load_tokenizer

_Loaded = TypeVar("_Loaded")
_FREE_PADDING = 8  # a run of the graph costs about as much as this many more tokens in one


class Session:
    """Loads an export, to score tokens and generate text with it.

    Many threads may share one session. Each call, and each sequence, has its own KV cache.
    `draft` is the folder of a small export with the same tokenizer, which guesses tokens for this
    one to check. It changes only the speed.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        provider: str | None = "cpu",
        threads: int | None = None,
        kernels: bool = True,
        draft: str | os.PathLike[str] | None = None,
    ) -> None:
        path = user_path(folder)
        manifest = open_export(path)
        self.sampling_defaults = read_sampling_defaults(path)
        """The publisher's settings. Only the repetition penalty applies without being asked for."""
        self.engine = load_engine(path, manifest, provider, threads, kernels)
        self.interface = self.engine.interface
        self._draft = (
            None if draft is None else load_draft(user_path(draft), self.engine, provider, threads)
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._load(load_tokenizer)

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return self._load(load_chat_template)

    def logits(
        self, ids: Iterable[ArrayLike], attention_mask: ArrayLike | None = None
    ) -> NDArray[np.float32]:
        """Return the logits of every token, as [batch, tokens, vocabulary].

        Shorter rows are padded on the left. For rows that are padded already, `attention_mask` is 0
        on the padding. The logits of padding mean nothing.
        """
        if attention_mask is None:
            rows = checked_rows(ids, self.interface.vocabulary_size)
            lengths = np.array([[len(row)] for row in rows])
            real = np.arange(lengths.max(), 0, -1) <= lengths
        else:
            table, real = rectangle(ids), rectangle(attention_mask) != 0
            if real.shape != table.shape:
                raise LoweringError(
                    f"attention_mask has shape {list(real.shape)}, and ids {list(table.shape)}"
                )
            kept = (row[places] for row, places in zip(table, real, strict=True))
            rows = checked_rows(kept, self.interface.vocabulary_size)
        logits = np.zeros((*real.shape, self.interface.vocabulary_size), np.float32)
        ends = [logits[index, -len(row) :] for index, row in enumerate(rows)]
        for group, sequences in grouped_sequences(self.engine, list(map(len, rows)), _FREE_PADDING):
            feed_together(sequences, (rows[i] for i in group), (ends[i] for i in group))
        for row_logits, places, end in zip(logits, real, ends, strict=True):
            if not places[-len(end) :].all():  # its padding is not all on the left
                row_logits[places] = end.copy()
        return logits

    def sequence(self) -> Sequence:
        return Sequence(self.engine)

    @overload
    def generate(
        self,
        prompt: str,
        max_new_tokens: int = 64,
        temperature: float | None = None,
        **options: Unpack[Options],
    ) -> Reply: ...

    @overload
    def generate(
        self,
        prompt: list[str],
        max_new_tokens: int = 64,
        temperature: float | None = None,
        **options: Unpack[Options],
    ) -> list[Reply]: ...

    def generate(
        self,
        prompt: str | list[str],
        max_new_tokens: int = 64,
        temperature: float | None = None,
        **options: Unpack[Options],
    ) -> Reply | list[Reply]:
        """Write the text that follows the prompt, or each prompt of a list, with no template."""
        if isinstance(prompt, str) or not isinstance(prompt, Iterable):
            return whole(self.stream(prompt, max_new_tokens, temperature, **options))
        generation = self._generation(max_new_tokens, temperature, options)
        prompts = list(map(self._encode, prompt))
        checked_rows(prompts, self.interface.vocabulary_size)
        replies = zip(prompts, generation.continue_prompts(self.engine, prompts), strict=True)
        return [whole(self._text(ids, tokens, options)) for ids, tokens in replies]

    def stream(
        self,
        prompt: str,
        max_new_tokens: int = 64,
        temperature: float | None = None,
        **options: Unpack[Options],
    ) -> ReplyStream:
        """Write what `generate` would, in pieces."""
        generation = self._generation(max_new_tokens, temperature, options)
        ids = self._encode(prompt)
        return self._text(ids, generation.continue_sequence(self.sequence(), ids), options)

    def chat(
        self,
        messages: list[Mapping[str, Any]],
        max_new_tokens: int = 1024,
        temperature: float | None = None,
        sequence: Sequence | None = None,
        *,
        tools: list[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        split_special_tokens: bool = True,
        **options: Unpack[Options],
    ) -> ReplyStream:
        """Write the assistant's next turn, in pieces. Each message has a `role` and a `content`.

        Pass the same `sequence` at each turn, and the earlier turns are not run again.
        """
        generation = self._generation(max_new_tokens, temperature, options)
        if self.chat_template is None:
            raise LoweringError(f"{self.engine.folder} has no chat template")
        ids = self.chat_template.encode(
            self.tokenizer,
            messages,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            split_special_tokens=split_special_tokens,
        )
        sequence = self.sequence() if sequence is None else sequence
        if not isinstance(sequence, Sequence) or sequence.engine is not self.engine:
            raise LoweringError("the sequence belongs to another session, or is no sequence")
        # A reply is a text of its own, so it starts without SentencePiece's leading space.
        return self._text([], generation.continue_sequence(sequence, ids), options)

    def _load(self, load: Callable[[Path], _Loaded]) -> _Loaded:
        try:
            return load(self.engine.folder)
        finally:
            refuse_if_replaced(self.engine.folder, self.engine.manifest)

    def _encode(self, prompt: str) -> list[int]:
        if not isinstance(prompt, str):
            raise LoweringError(f"a prompt is text, not {type(prompt).__name__}")
        if not prompt:
            raise LoweringError("the prompt is empty")
        return self.tokenizer.encode(prompt)

    def _generation(
        self, max_new_tokens: int, temperature: float | None, options: Options
    ) -> Generation:
        sampling = read_options(temperature, options, self.sampling_defaults)
        guess = options.get("guess", True) and self.engine.kernels and self.interface.exact_steps
        ends, context = self.engine.manifest.end_tokens, self.interface.maximum_context
        seed, draft = options.get("seed"), self._draft if guess else None
        return Generation(max_new_tokens, sampling, seed, guess, ends, context, draft)

    def _text(self, prompt: list[int], tokens: Tokens, options: Options) -> ReplyStream:
        skip = options.get("skip_special_tokens", True)
        return ReplyStream(tokens, self.tokenizer.stream(prompt, skip_special_tokens=skip))
