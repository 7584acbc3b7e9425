"""Safetensors, in one file or in shards, as lazy weights."""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import PureWindowsPath
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from lowering.passes.errors import LoweringError, refuse
from lowering.passes.weights import BFLOAT16, FLOAT16, FLOAT32, Weight
from lowering.readers.folder import Folder
from lowering.text.files import read_bytes, read_document

_TYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")

# Pages that were read stay resident until their mapping closes. So each tensor gets a mapping of
# its own, and only enough stay open for a recipe that joins a few tensors.
_OPEN_TENSORS = 4


def holds_weights(folder: Folder, weights_file: str) -> bool:
    return folder.holds(weights_file) or folder.holds(_index_file(weights_file))


def read_weights(
    folder: Folder, weights_file: str, is_harmless: Callable[[str], bool]
) -> tuple[str, dict[str, Weight]]:
    """The file that faults should name, and the tensors by their stored names."""

    @lru_cache(_OPEN_TENSORS)
    def open_tensor(shard: str, name: str) -> Any:
        with _open(folder, shard) as file:
            return file.get_slice(name)

    def rows(shard: str, name: str, start: int, stop: int) -> NDArray[Any]:
        values: NDArray[Any] = open_tensor(shard, name)[start:stop]
        return values

    origin, shards = _find_shards(folder, weights_file)
    weights: dict[str, Weight] = {}
    homes: dict[str, str] = {}
    faults = []
    for shard in shards:
        for name, shape, stored_type in _list_tensors(folder, shard):
            if is_harmless(name):
                continue
            if homes.setdefault(name, shard) != shard:
                faults.append(f"tensor {name} is in both {homes[name]} and {shard}")
            elif stored_type not in _TYPES:
                faults.append(f"tensor {name} has type {stored_type}, not {' or '.join(_TYPES)}")
            else:
                weights[name] = Weight(shape, _TYPES[stored_type], partial(rows, shard, name))
    refuse(origin, faults)
    return origin, weights


def _index_file(weights_file: str) -> str:
    return f"{weights_file}.index.json"


def _find_shards(folder: Folder, weights_file: str) -> tuple[str, list[str]]:
    # The single file goes before an index, as in transformers.
    index_file = _index_file(weights_file)
    folder.fetch([weights_file])
    if folder.holds(weights_file):
        return folder.origin(weights_file), [weights_file]
    folder.fetch([index_file])
    if not folder.holds(index_file):
        raise LoweringError(
            f"{folder.name}: holds no {weights_file} or {index_file}{_pickle_hint(folder)}"
        )

    origin = folder.origin(index_file)
    shards = _listed_shards(read_document(folder.path / index_file, origin), origin)
    folder.fetch(shards)
    refuse(origin, (f"shard {shard} is missing" for shard in shards if not folder.holds(shard)))
    return origin, shards


def _pickle_hint(folder: Folder) -> str:
    pickles = sorted(path.name for path in folder.path.glob("*") if path.suffix in _PICKLES)
    if not pickles and not folder.remote:
        return ""
    names = ", ".join(pickles[:3]) or "pytorch_model.bin"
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


def _list_tensors(folder: Folder, shard: str) -> Iterator[tuple[str, tuple[int, ...], str]]:
    with _open(folder, shard) as file:
        for name in file.offset_keys():
            tensor = file.get_slice(name)
            yield name, tuple(tensor.get_shape()), tensor.get_dtype()


@contextmanager
def _open(folder: Folder, shard: str) -> Iterator[Any]:
    try:
        with safe_open(folder.path / shard, "numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        origin = folder.origin(shard)
        read_bytes(folder.path / shard, origin, limit=0)  # which knows some plainer causes
        fault = f"is cut off, or is not a safetensors file ({error})"
        raise LoweringError(f"{origin}: {fault}") from error
