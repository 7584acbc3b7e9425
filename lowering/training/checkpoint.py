"""Write trained weights as a checkpoint in our own layout."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from lowering.errors import LoweringError
from lowering.model.spec import BaseSpec
from lowering.readers.native import NATIVE, spec_document
from lowering.storage.staging import Move, held, names_in, staged, writing
from lowering.text.files import TextFiles
from lowering.text.sampling_defaults import GENERATION_FILE


def write_checkpoint(
    folder: Path, spec: BaseSpec, weights: Mapping[str, NDArray[np.float32]], text: TextFiles
) -> None:
    def swap(new: Path, retired: Path) -> list[Move]:
        _refuse_if_taken(folder)
        # The config arrives last, as it is what makes the folder a checkpoint.
        return [(new / n, folder / n) for n in sorted(names_in(new), key=NATIVE.config_file.__eq__)]

    with writing(folder), held(folder) if folder.is_dir() else nullcontext():
        _refuse_if_taken(folder)
    # Some end tokens may have come from the source's config, which is not carried over.
    generation = json.loads(text.files.get(GENERATION_FILE, b"{}"))
    generation["eos_token_id"] = text.end_tokens
    files = {
        **text.files,
        GENERATION_FILE: json.dumps(generation, indent=2).encode(),
        NATIVE.config_file: json.dumps(spec_document(spec), indent=2).encode(),
    }
    with staged(folder, sum(weight.nbytes for weight in weights.values()), swap) as staging:
        for name, content in files.items():
            (staging / name).write_bytes(content)
        try:
            save_file(dict(weights), staging / NATIVE.weights_file)
        except SafetensorError as error:
            raise OSError(error) from error
        # safetensors makes a file that only its owner can read.
        shutil.copymode(staging / NATIVE.config_file, staging / NATIVE.weights_file)


def _refuse_if_taken(folder: Path) -> None:
    if names_in(folder) if folder.is_dir() else os.path.lexists(folder):
        raise LoweringError(f"{folder} exists and is not an empty folder; name another")
