"""How a byte-level vocabulary writes bytes as characters."""

# A visible Latin-1 byte is itself, and the rest are numbered from U+0100 up.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = dict(enumerate(_INVISIBLE_BYTES, start=0x100))
_FROM_LATIN_1 = {byte: character for character, byte in _TO_LATIN_1.items()}


def to_characters(content: bytes) -> str:
    return content.decode("latin-1").translate(_FROM_LATIN_1)


def to_bytes(piece: str) -> bytes:
    return piece.translate(_TO_LATIN_1).encode("latin-1")
