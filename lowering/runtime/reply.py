"""The text that a model writes, whole or in pieces, together with why it ended."""

from collections.abc import Generator, Iterator
from typing import Literal, Self

from lowering.text.tokenizer import TextStream

FinishReason = Literal["stop", "length", "context"]
"""The model wrote an end token, `max_new_tokens` was reached, or the context is full."""

Tokens = Generator[int, None, FinishReason]


class Reply(str):
    """A `str` that also says why it ended."""

    finish_reason: FinishReason


class ReplyStream(Iterator[str]):
    """The pieces of a reply, as they are written. No piece ends inside a character."""

    def __init__(self, tokens: Tokens, text: TextStream) -> None:
        self._tokens, self._text = tokens, text
        self.finish_reason: FinishReason | None = None
        """None until the last piece has been read."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while True:
            try:
                token = next(self._tokens)
            except StopIteration as end:
                self.finish_reason = self.finish_reason or end.value
                if end.value and (rest := self._text.finish()):
                    return rest
                raise StopIteration from None
            if piece := self._text.push(token):
                return piece

    def close(self) -> None:
        """Stop writing, and free what the reply holds."""
        self._tokens.close()


def whole(stream: ReplyStream) -> Reply:
    """Read a new stream to its end."""
    reply = Reply("".join(stream))
    assert stream.finish_reason is not None
    reply.finish_reason = stream.finish_reason
    return reply
