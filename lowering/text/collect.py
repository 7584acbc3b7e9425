"""Gathering a checkpoint's tokenizer, chat template and end tokens for an export."""

import os
from dataclasses import dataclass
from pathlib import Path

from lowering.source import TextFiles
from lowering.text.chat import load_chat_template
from lowering.text.files import read_bytes, read_json, read_text
from lowering.text.tokenizer import load_tokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model")  # the first one found is used
_COMPANION_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
TEXT_FILES: tuple[str, ...] = (*_VOCABULARY_FILES, *_COMPANION_FILES)
"""What to download from a hub repository. All are optional."""


@dataclass(frozen=True)
class _Ending:
    eos_token_id: int | list[int] | None = None


def collect_text_files(folder: Path) -> TextFiles:
    """Everything is loaded once here, so a broken file stops the export and not its first run."""
    present = [name for name in TEXT_FILES if os.path.lexists(folder / name)]
    vocabulary = [name for name in present if name in _VOCABULARY_FILES][:1]
    companions = [name for name in present if name in _COMPANION_FILES]
    if not vocabulary:
        return TextFiles({}, _end_tokens(folder, None))
    files = {name: _clean_copy(folder / name) for name in vocabulary + companions}
    load_chat_template(folder)
    return TextFiles(files, _end_tokens(folder, load_tokenizer(folder).end_token))


def _clean_copy(path: Path) -> bytes:
    """Text loses any byte order mark and CRLF, which other runtimes' parsers trip on."""
    return read_bytes(path, path) if path.suffix == ".model" else read_text(path).encode()


def _end_tokens(folder: Path, tokenizer_end: int | None) -> tuple[int, ...]:
    tokens = [tokenizer_end]
    for name in ("config.json", "generation_config.json"):
        listed = read_json(folder / name, _Ending).eos_token_id
        tokens += listed if isinstance(listed, list) else [listed]
    return tuple(sorted({token for token in tokens if token is not None and token >= 0}))
