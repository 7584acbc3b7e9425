"""The tokens that end a text, and the generation_config.json that an export holds."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lowering.text.files import Document, TextFiles, read_json
from lowering.text.sampling_defaults import GENERATION_FILE
from lowering.text.settings import json_file

_SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class _Ending:
    eos_token_id: int | list[int] | None = None
    text_config: "_Ending | None" = None


def collect_generation_config(folder: Path, tokenizer_end: int | None) -> TextFiles:
    """Gather a checkpoint's end tokens and defaults. config.json's count only in want of others."""
    path, model_path = folder / GENERATION_FILE, folder / "config.json"
    if path.exists():
        document = read_json(path, Document)
    else:  # as in transformers, for checkpoints that are older than the file
        config = read_json(model_path, Document)
        document = {key: config[key] for key in _SAMPLING_KEYS if config.get(key) is not None}
    listed = _listed_ends(path) or _listed_ends(model_path)
    return with_end_tokens(document, listed if tokenizer_end is None else [*listed, tokenizer_end])


def with_end_tokens(document: Document, tokens: Iterable[int]) -> TextFiles:
    """Write a generation config that names these end tokens, unless it would say nothing."""
    ends = tuple(sorted(set(tokens)))
    if ends or "eos_token_id" in document:
        document = document | {"eos_token_id": list(ends) or None}
    return TextFiles({GENERATION_FILE: json_file(document)} if document else {}, ends)


def _listed_ends(path: Path) -> list[int]:
    ending = read_json(path, _Ending)
    listed = (ending.text_config or ending if ending.eos_token_id is None else ending).eos_token_id
    tokens = listed if isinstance(listed, list) else [listed]
    return [token for token in tokens if token is not None and token >= 0]
