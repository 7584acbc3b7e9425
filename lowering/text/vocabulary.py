"""What every kind of vocabulary can do."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple, Protocol

from lowering.text.settings import AddedToken


class Occurrence(NamedTuple):
    """An added token, and the characters of a text that spell it."""

    token: int
    start: int
    stop: int


class Vocabulary(Protocol):
    @property
    def added(self) -> Mapping[int, AddedToken]:
        """The tokens that are cut out of a text first, by id."""

    @property
    def framing(self) -> tuple[list[int], list[int]]:
        """The ids that are added before a text, and after it."""

    @property
    def tokenizer_class(self) -> str:
        """The class with which transformers would read the vocabulary as we do."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def locate(self, text: str) -> tuple[list[int], list[Occurrence]]:
        """Encode a text without BOS or EOS, and say where its added tokens stand."""

    def encode_around(self, text: str, kept: Sequence[Occurrence], avoided: Set[int]) -> list[int]:
        """Encode a text with no added tokens but the kept ones.

        What lies between them is plain text, and is spelled without the avoided tokens.
        """

    def find(self, piece: str) -> int | None:
        """Return the id of the token that is written exactly so."""

    def is_special(self, token: int) -> bool:
        """Say whether a token is a signal to or from the model, and no part of a text."""

    def spell(self, token: int, opens_text: bool) -> bytes:
        """Return a token's share of the UTF-8 text. An id that the vocabulary lacks has none."""
