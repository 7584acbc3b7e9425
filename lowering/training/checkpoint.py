"""Write trained weights as a checkpoint in our own layout."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.numpy import save_file

from lowering.output_folder import check_destination, staged
from lowering.passes.errors import LoweringError
from lowering.readers.native import NATIVE
from lowering.source import TextFiles
from lowering.spec import Spec

_GENERATION_FILE = "generation_config.json"


def write_checkpoint(
    folder: Path, spec: Spec, weights: Mapping[str, NDArray[np.float32]], text: TextFiles
) -> None:
    try:
        check_destination(folder, force=False)
    except LoweringError:
        raise LoweringError(f"{folder} exists and is not an empty folder; name another") from None
    # Some end tokens may have come from the source's config, which is not carried over.
    generation = json.loads(text.files.get(_GENERATION_FILE, b"{}"))
    generation["eos_token_id"] = text.end_tokens
    files = {
        **text.files,
        _GENERATION_FILE: json.dumps(generation, indent=2).encode(),
        NATIVE.config_file: TypeAdapter(Spec).dump_json(spec, indent=2),
    }
    with staged(folder, False, sum(weight.nbytes for weight in weights.values())) as staging:
        for name, content in files.items():
            (staging / name).write_bytes(content)
        try:
            save_file(dict(weights), staging / NATIVE.weights_file)
        except SafetensorError as error:
            raise OSError(error) from error
        # safetensors makes a file that only its owner can read.
        shutil.copymode(staging / NATIVE.config_file, staging / NATIVE.weights_file)
