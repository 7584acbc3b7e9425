"""A GGUF's SentencePiece vocabulary, as the tokenizer.model that it was made from."""

import warnings
from collections.abc import Sequence
from typing import Any

from gguf import TokenType
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from lowering.readers.gguf.vocabulary import Vocabulary

_PROTOCOL: Any = sentencepiece_model_pb2  # its classes are made when it is imported


def tokenizer_model(origin: str, vocabulary: Vocabulary) -> bytes:
    model = _PROTOCOL.ModelProto()
    types, scores = _piece_types(vocabulary), _scores(origin, vocabulary)
    for token, text in enumerate(vocabulary.tokens):
        model.pieces.add(piece=text or f"[EMPTY{token}]", score=scores[token], type=types[token])
    model.trainer_spec.model_type = _PROTOCOL.TrainerSpec.BPE
    model.trainer_spec.byte_fallback = TokenType.BYTE in types
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.add_dummy_prefix = vocabulary.add_space_prefix
    model.normalizer_spec.remove_extra_whitespaces = vocabulary.remove_extra_whitespaces
    content: bytes = model.SerializeToString()
    SentencePieceProcessor().LoadFromSerializedProto(content)  # which refuses a broken model
    return content


def _piece_types(vocabulary: Vocabulary) -> list[int]:
    """The two formats number their types alike. Added tokens are left to tokenizer_config.json."""
    stored, unknown = vocabulary.types, vocabulary.unknown_token_id
    if unknown is None:
        unknown = stored.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in stored else 0
    types = [
        kind if text and kind in (TokenType.NORMAL, TokenType.BYTE) else TokenType.CONTROL
        for text, kind in zip(vocabulary.tokens, stored, strict=True)
    ]
    types[unknown] = TokenType.UNKNOWN
    return types


def _scores(origin: str, vocabulary: Vocabulary) -> Sequence[float]:
    """The converter writes one score for all if the checkpoint had only a tokenizer.json."""
    if len(set(vocabulary.scores)) > 1:
        return vocabulary.scores
    warnings.warn(
        f"{origin}: tokenizer.ggml.scores does not rank the tokens, so they merge in the order of "
        "their ids, and some text may get other ids than the publisher's",
        stacklevel=1,
    )
    return range(0, -len(vocabulary.tokens), -1)
