"""Fetch and collect the tokenizer, chat template and end tokens that lie in a folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from lowering.errors import LoweringError
from lowering.readers.folder import Folder
from lowering.text.collect import COMPANION_FILES, TEXT_FILES, collect_text_files
from lowering.text.files import Document, TextFiles
from lowering.text.sampling_defaults import GENERATION_FILE
from lowering.text.settings import SETTINGS_FILE
from lowering.text.template_files import TEMPLATE_FILE
from lowering.text.tokenizer import VOCABULARY_FILES

_CONFIG = "config.json"
_OLD_TEMPLATE = "chat_template.json"

# Files that a key of tokenizer_config.json can stand in for.
_STAND_INS = {
    TEMPLATE_FILE: "chat_template",
    "special_tokens_map.json": "eos_token",
    "added_tokens.json": "added_tokens_decoder",
}


def read_text(folder: Folder) -> TextFiles:
    _prepare(folder)
    return collect_text_files(folder.path)


def read_adapted_text(adapter: Folder, base: Folder) -> TextFiles:
    """Take the tokenizer that the adapter was saved with, and the rest from its base."""
    _prepare(adapter, is_adapter=True)
    homes = {file: adapter for file in TEXT_FILES if os.path.lexists(adapter.path / file)}
    inherited = [_CONFIG, GENERATION_FILE]
    if homes.keys().isdisjoint(VOCABULARY_FILES):
        _prepare(base)
        inherited += VOCABULARY_FILES if SETTINGS_FILE in homes else TEXT_FILES
    else:
        base.fetch(inherited)
        base.watch(inherited)
    return _collect({file: base for file in inherited if base.holds(file)} | homes)


def _collect(homes: Mapping[str, Folder]) -> TextFiles:
    """Collect files from several folders, through a folder of links to them."""
    with TemporaryDirectory() as links:
        for file, folder in homes.items():
            Path(links, file).parent.mkdir(exist_ok=True)
            Path(links, file).symlink_to((folder.path / file).absolute())
        try:
            return collect_text_files(Path(links))
        except LoweringError as error:
            message = str(error)
            for file, folder in homes.items():
                message = message.replace(str(Path(links, file)), folder.origin(file))
            raise LoweringError(message) from error


def _prepare(folder: Folder, is_adapter: bool = False) -> None:
    """Watch a folder's text files on disk, or download those on the hub that will be read."""
    folder.watch([_CONFIG, *TEXT_FILES])
    if not folder.remote:
        return
    files = [file for file in COMPANION_FILES if file != _OLD_TEMPLATE and folder.offers(file)]
    files += [file for file in VOCABULARY_FILES if folder.offers(file)][:1]
    if folder.remote.files is None:
        files += _usual_files(folder, is_adapter)
    folder.fetch(dict.fromkeys(files))
    if folder.offers(_OLD_TEMPLATE) and not (
        folder.holds(TEMPLATE_FILE) or _settings(folder).get("chat_template")
    ):
        folder.fetch([_OLD_TEMPLATE])


def _settings(folder: Folder) -> Document:
    return folder.document(SETTINGS_FILE) if folder.holds(SETTINGS_FILE) else {}


def _usual_files(folder: Folder, is_adapter: bool) -> list[str]:
    """Name the files that a cache must hold, or know to be absent, when it has no list of them.

    Offline, a file that was never downloaded looks like one that the model does not have.
    """
    files = [SETTINGS_FILE] if is_adapter else [SETTINGS_FILE, GENERATION_FILE]
    if not any(map(folder.holds, VOCABULARY_FILES)):
        if not folder.may_offer(SETTINGS_FILE):
            return files
        files.append(VOCABULARY_FILES[0])
    settings = _settings(folder)
    covered = {file for file, key in _STAND_INS.items() if settings.get(key)}
    if folder.holds(_OLD_TEMPLATE):
        covered.add(TEMPLATE_FILE)
    if folder.holds("tokenizer.json"):
        covered.add("added_tokens.json")
    return files + [file for file in _STAND_INS if file not in covered]
