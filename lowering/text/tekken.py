"""Mistral's tekken.json, a tiktoken vocabulary, as a pipeline of the tokenizers library."""

from dataclasses import dataclass
from pathlib import Path

import tokenizers
from pydantic import Base64Bytes
from tokenizers import Regex, decoders, models, pre_tokenizers

from lowering.errors import LoweringError, refuse
from lowering.text.byte_characters import to_characters
from lowering.text.files import read_json, reading
from lowering.text.json_vocabulary import framing_processor

# Files up to this version may leave their special tokens out, which are then these.
_LAST_VERSION_WITH_DEFAULTS = 7
_DEFAULT_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


@dataclass(frozen=True)
class _Config:
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


@dataclass(frozen=True)
class _Token:
    rank: int
    token_bytes: Base64Bytes


@dataclass(frozen=True)
class _SpecialToken:
    rank: int
    token_str: str


@dataclass(frozen=True)
class _Tekken:
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_SpecialToken] | None = None


def read_tekken(path: Path) -> tokenizers.Tokenizer:
    """Read a vocabulary whose special tokens come first, and then the others in order of rank."""
    tekken = read_json(path, _Tekken)
    with reading(path):
        special, pieces = _special_tokens(path, tekken), _pieces(path, tekken)
        ids = {piece: token for token, piece in enumerate(pieces, start=len(special))}
        merges = _merges(ids)
        ids |= {text: token for token, text in enumerate(special)}
        if len(ids) < tekken.config.default_vocab_size:
            raise LoweringError(f"{path}: vocab and special_tokens spell a token twice")

        pipeline = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=True))
        words = pre_tokenizers.Split(Regex(tekken.config.pattern), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
        pipeline.decoder = decoders.ByteLevel()
        pipeline.add_special_tokens(special)
        pipeline.post_processor = framing_processor({"<s>": special.index("<s>")}, {})
    return pipeline


def _special_tokens(path: Path, tekken: _Tekken) -> list[str]:
    config, count = tekken.config, tekken.config.default_num_special_tokens
    if tekken.special_tokens is not None:
        named = {token.rank: token.token_str for token in tekken.special_tokens}
    elif int(config.version.removeprefix("v")) <= _LAST_VERSION_WITH_DEFAULTS:
        named = dict(enumerate(_DEFAULT_SPECIAL_TOKENS))
    else:
        raise LoweringError(f"{path}: special_tokens is missing, and {config.version} needs it")
    if "<s>" not in named.values():
        raise LoweringError(f"{path}: special_tokens has no <s>")
    if not max(named) < count <= min(config.default_vocab_size, len(tekken.vocab) + (1 << 16)):
        raise LoweringError(
            f"{path}: config.default_num_special_tokens ({count}) does not suit {len(named)} "
            f"special tokens and a default_vocab_size of {config.default_vocab_size}"
        )
    return [named.get(token, f"<SPECIAL_{token}>") for token in range(count)]


def _pieces(path: Path, tekken: _Tekken) -> list[str]:
    """Spell the tokens that the model has. The file may list more."""
    size = tekken.config.default_vocab_size
    count = size - tekken.config.default_num_special_tokens
    if len(tekken.vocab) < count:
        raise LoweringError(
            f"{path}: vocab has {len(tekken.vocab)} tokens, "
            f"and config.default_vocab_size ({size}) needs {count}"
        )
    used = tekken.vocab[:count]
    misplaced = ((place, one.rank) for place, one in enumerate(used) if one.rank != place)
    refuse(path, (f"vocab[{place}] has the rank {rank}" for place, rank in misplaced))
    return [to_characters(token.token_bytes) for token in used]


def _merges(ids: dict[str, int]) -> list[tuple[str, str]]:
    """List every way to join two tokens into a third, as tiktoken takes any: lowest id first."""
    merges = []
    for piece in ids:
        cuts = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
        pairs = [(left, right) for left, right in cuts if left in ids and right in ids]
        merges += sorted(pairs, key=lambda pair: ids[pair[0]])
    return merges
