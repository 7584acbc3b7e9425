"""Characters that can stand in for others, because a text does not use them."""

from collections.abc import Iterator

from lowering.errors import LoweringError

# Rare ideographs are printable and have no case, so repr, filters and normalizers keep them.
_FIRST, _END = 0x20000, 0x110000


def unused_characters(text: str) -> Iterator[str]:
    used = set(text)
    yield from (character for character in map(chr, range(_FIRST, _END)) if character not in used)
    raise LoweringError(f"the text has too many different characters ({len(used):,})")
