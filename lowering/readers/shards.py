"""Safetensors, in one file or in shards, as lazy weights."""

import reprlib
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePath, PureWindowsPath
from typing import Any

from lowering.errors import LoweringError, refuse
from lowering.readers.folder import Folder
from lowering.readers.safetensors_header import CODE_TYPES, FLOAT_TYPES, read_header
from lowering.weights.lazy import Weight

_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_CODES_HINT = "; codes need a quantization_config in config.json"


def offers_weights(folder: Folder, weights_file: str) -> bool:
    return folder.offers(weights_file) or folder.offers(_index_file(weights_file))


def read_weights(
    folder: Folder, weights_file: str, is_harmless: Callable[[str], bool], types: Collection[str]
) -> tuple[str, dict[str, Weight]]:
    """The file that faults should name, and the tensors by their stored names."""
    origin, shards = _find_shards(folder, weights_file)
    return origin, read_shards(folder, origin, shards, is_harmless, types)


def read_shards(
    folder: Folder,
    origin: str,
    shards: Iterable[str],
    is_harmless: Callable[[str], bool],
    types: Collection[str] = FLOAT_TYPES,
) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    homes: dict[str, str] = {}
    faults = []
    for shard in shards:
        header = read_header(folder, shard)
        for name, entry in header.entries.items():
            if is_harmless(name):
                continue
            if homes.setdefault(name, shard) != shard:
                faults.append(f"tensor {name} is in both {homes[name]} and {shard}")
            elif entry.dtype not in types:
                hint = _CODES_HINT if entry.dtype in CODE_TYPES else ""
                faults.append(
                    f"tensor {name} has type {entry.dtype}, not {' or '.join(types)}{hint}"
                )
            else:
                weights[name] = header.weight(name)
    refuse(origin, faults)
    return weights


def _index_file(weights_file: str) -> str:
    return f"{weights_file}.index.json"


def _find_shards(folder: Folder, weights_file: str) -> tuple[str, list[str]]:
    # The single file goes before an index, as in transformers.
    index_file = _index_file(weights_file)
    folder.watch([weights_file])
    if folder.offers(weights_file):
        folder.fetch([weights_file])
        return folder.origin(weights_file), [weights_file]
    if not folder.offers(index_file):
        folder.fetch([weights_file, index_file])  # offline, this says what the cache lacks
        raise LoweringError(
            f"{folder.name}: holds no {weights_file} or {index_file}{_pickle_hint(folder)}"
        )

    origin = folder.origin(index_file)
    shards = _listed_shards(folder.document(index_file), origin)
    folder.fetch(shards)
    refuse(origin, (f"shard {shard} is missing" for shard in shards if not folder.holds(shard)))
    return origin, shards


def _pickle_hint(folder: Folder) -> str:
    pickles = [file for file in folder.listing() if PurePath(file).suffix in _PICKLES]
    if not pickles:
        return ""
    names = ", ".join(pickles[:3])
    return f"; pickled weights ({names}) can run code and are never read: use safetensors"


def _listed_shards(index: dict[str, Any], origin: str) -> list[str]:
    homes = index.get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise LoweringError(
            f"{origin}: weight_map ({reprlib.repr(homes)}) does not map tensors to file names"
        )
    shards = sorted(set(homes.values()))
    refuse(origin, (f"shard {shard} is outside the folder" for shard in shards if _escapes(shard)))
    return shards


def _escapes(shard: str) -> bool:
    """Judged by name, since the hub's cache is made of links that do lead out of the folder."""
    path = PureWindowsPath(shard)  # knows both separators, and drives
    return bool(path.anchor) or ".." in path.parts
