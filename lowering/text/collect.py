"""Gathering a checkpoint's tokenizer, chat template and end tokens for an export.

Other programs read an export's files too, and each fills a gap in them in its own way. So the files
state all that we made of the publisher's, and leave nothing to a tokenizer's class.
"""

import os
from pathlib import Path

from lowering.text.files import Document, TextFiles, read_bytes, read_json, read_text
from lowering.text.generation_config import collect_generation_config
from lowering.text.json_vocabulary import JsonVocabulary
from lowering.text.sampling_defaults import GENERATION_FILE
from lowering.text.settings import OLDER_FILES, SETTINGS_FILE, Settings, json_file, read_settings
from lowering.text.template_files import TEMPLATE_FILE, TEMPLATE_FILES, read_template
from lowering.text.tokenizer import VOCABULARY_FILES, find_vocabulary, load_tokenizer
from lowering.text.vocabulary import Vocabulary

COMPANION_FILES = (SETTINGS_FILE, *OLDER_FILES, *TEMPLATE_FILES, GENERATION_FILE)
TEXT_FILES: tuple[str, ...] = (*VOCABULARY_FILES, *COMPANION_FILES)
"""Every file that can govern a folder's text. All are optional, and only one vocabulary is read."""

# With these, transformers would change or replace what a tokenizer.json says.
_OVERRIDING_KEYS = ("add_prefix_space", "auto_map", "from_slow", "fix_mistral_regex")


def collect_text_files(folder: Path) -> TextFiles:
    """Everything is loaded once here, so a broken file stops the export and not its first run."""
    if (path := find_vocabulary(folder)) is None:
        return collect_generation_config(folder, None)
    companions = {
        name: read_text(folder / name)  # without a byte order mark or CRLF, which parsers trip on
        for name in COMPANION_FILES
        if os.path.lexists(folder / name)
    }
    files = {name: companions[name].encode() for name in OLDER_FILES if name in companions}
    settings, tokenizer = read_settings(folder), load_tokenizer(folder)
    files |= _vocabulary_file(path, tokenizer.vocabulary)

    document = _stated(read_json(folder / SETTINGS_FILE, Document), settings, tokenizer.vocabulary)
    template = read_template(folder, settings)
    if template is None or template.source != settings.chat_template:
        document.pop("chat_template", None)  # which onnxruntime-genai would prefer to the file
        files |= {TEMPLATE_FILE: template.source.encode()} if template else {}
    files[SETTINGS_FILE] = json_file(document)
    generation = collect_generation_config(folder, tokenizer.end_token)
    return TextFiles({**files, **generation.files}, generation.end_tokens)


def _vocabulary_file(path: Path, vocabulary: Vocabulary) -> dict[str, bytes]:
    if not isinstance(vocabulary, JsonVocabulary):
        return {"tokenizer.model": read_bytes(path, path)}
    text = read_text(path) if vocabulary.as_published else vocabulary.pipeline.to_str()
    return {"tokenizer.json": text.encode()}


def _stated(document: Document, settings: Settings, vocabulary: Vocabulary) -> Document:
    """Complete the publisher's settings with what the vocabulary really does."""
    before, after = vocabulary.framing
    roles = {role: vocabulary.find(text) for role, text in settings.roles.items()}
    document = document | settings.roles
    document |= {
        "add_bos_token": roles.get("bos_token") in before,
        "add_eos_token": roles.get("eos_token") in after,
        "added_tokens_decoder": {
            token: vars(one) for token, one in sorted(vocabulary.added.items())
        },
        "tokenizer_class": vocabulary.tokenizer_class,
    }
    document.pop("split_special_tokens", None)
    if isinstance(vocabulary, JsonVocabulary):
        return {key: value for key, value in document.items() if key not in _OVERRIDING_KEYS}
    return document | {"legacy": settings.legacy is not False}  # transformers changed its default
