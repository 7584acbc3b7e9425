"""The replies of `lowering run`: one, or a chat at a terminal."""

import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress

from lowering.errors import LoweringError, inert
from lowering.runtime.options import Options
from lowering.runtime.reply import ReplyStream
from lowering.runtime.session import Session
from lowering.tools.commands.streams import tell

Messages = list[Mapping[str, str]]


class Conversation:
    """With `raw`, each prompt is continued as it is, and nothing is remembered."""

    def __init__(
        self,
        session: Session,
        raw: bool,
        system: str | None,
        max_new_tokens: int,
        temperature: float,
        options: Options,
    ) -> None:
        self._session, self._raw, self._sequence = session, raw, session.sequence()
        self._max_new_tokens, self._temperature, self._options = (
            max_new_tokens,
            temperature,
            options,
        )
        self._system: Messages = [] if system is None else [{"role": "system", "content": system}]
        self._turns: Messages = []

    def hold(self) -> None:
        """Answer each line that is typed. An error or Ctrl-C ends only the turn."""
        for line in _typed_lines():
            try:
                if line.strip() == "/clear":
                    self._turns = []
                else:
                    self.answer(line)
            except KeyboardInterrupt:
                pass
            except LoweringError as error:
                tell(f"error: {error}")

    def answer(self, prompt: str) -> None:
        """Print the reply as it is written. What was printed is remembered, even if it is cut."""
        limits = self._max_new_tokens, self._temperature
        if self._raw:
            turns, reply = [], self._session.stream(prompt, *limits, **self._options)
        else:
            turns = self._fitting([*self._turns, {"role": "user", "content": prompt}])
            messages = [*self._system, *turns]
            reply = self._session.chat(messages, *limits, self._sequence, **self._options)
        pieces, at_terminal = list[str](), sys.stdout.isatty()
        try:
            for piece in reply:
                pieces.append(piece)
                print(inert(piece.replace("\r", "")) if at_terminal else piece, end="")
        finally:
            if pieces or reply.finish_reason:
                self._turns = [*turns, {"role": "assistant", "content": "".join(pieces)}]
                print()
        self._tell_if_cut(reply)

    def _fitting(self, turns: Messages) -> Messages:
        """Drop the oldest exchanges if the context has too little room left for a reply."""
        context = self._session.interface.maximum_context
        reserve = max(min(self._max_new_tokens, context // 4), 1)
        if len(turns) == 1 or self._token_count(turns) + reserve <= context:
            return turns
        if self._token_count(turns[-1:]) >= context:
            return turns[-1:]  # it is refused, and the chat stays as it was
        # What is kept has to be run again, so enough goes for that to be seldom.
        starts = range(2, len(turns), 2)
        start = next(
            (s for s in starts if self._token_count(turns[s:]) <= context // 2), starts[-1]
        )
        tell(
            f"The context of {context} tokens is full, so the chat goes on without its first "
            f"{start} messages, from {turns[0]['content'][:40]!r} on."
        )
        return turns[start:]

    def _token_count(self, turns: Messages) -> int:
        template = self._session.chat_template
        assert template is not None
        return len(template.encode(self._session.tokenizer, [*self._system, *turns]))

    def _tell_if_cut(self, reply: ReplyStream) -> None:
        if reply.finish_reason == "length":
            tell(f"The reply was cut at the limit of --max-new-tokens {self._max_new_tokens}.")
        elif reply.finish_reason == "context":
            context = self._session.interface.maximum_context
            tell(f"The reply was cut at the end of the model's context of {context} tokens.")


def _typed_lines() -> Iterator[str]:
    tell("Ctrl-C stops a reply or clears the line, /clear starts again, and Ctrl-D leaves.")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokenizer then refuses just that line
    if at_terminal := sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and history)
    while True:
        try:
            line = input("> " if at_terminal else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            tell("")
            continue
        if line.strip():
            yield line
