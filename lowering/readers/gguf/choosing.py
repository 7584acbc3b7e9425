"""Which GGUF file a folder or a hub repository stands for."""

import re

from lowering.errors import LoweringError
from lowering.readers.folder import Folder
from lowering.readers.gguf.parts import first_part

# Vision projectors, importance matrices and macOS's shadow files are published beside models.
_NO_MODEL = re.compile(r"mmproj|imatrix(\.gguf)+$|(^|/)\._")


def offers_only_gguf(folder: Folder) -> bool:
    """Whether the folder has GGUF models and no safetensors.

    A config.json does not count: repositories of GGUF files often hold a stub of one.
    """
    return bool(_models(folder)) and not any(".safetensors" in file for file in folder.listing())


def choose_file(folder: Folder, tag: str | None) -> str:
    """The only model, or the only one that has `tag` as a word of its name, in either case."""
    models = _models(folder)
    chosen = _tagged(models, tag) if tag else models
    if len(chosen) == 1:
        return chosen[0]
    found = f"{len(chosen)} GGUF models" if chosen else "no GGUF model"
    tagged = f" tagged {tag}" if tag else ""
    choices = "".join(f"\n  {folder.origin(file)}" for file in chosen or models)
    advice = f"; name one of these:{choices}" if choices else ""
    raise LoweringError(f"{folder.name}: holds {found}{tagged}{advice}")


def _models(folder: Folder) -> list[str]:
    files = (file for file in folder.listing() if file.lower().endswith(".gguf"))
    return sorted({first_part(file) for file in files if not _NO_MODEL.search(file)})


def _tagged(files: list[str], tag: str) -> list[str]:
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
    return [file for file in files if word.search(file)]
