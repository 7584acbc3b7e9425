import json

import numpy as np
import pytest
from readers.tiny import CONFIG, tiny_tensors
from safetensors.numpy import save_file


@pytest.fixture
def config_file(tmp_path):
    """Write a tiny Llama's config with some keys changed. `...` removes a key."""

    def write(base=CONFIG, **changes):
        document = {key: value for key, value in {**base, **changes}.items() if value is not ...}
        path = tmp_path / "config.json"
        path.write_text(json.dumps(document))
        return path

    return write


@pytest.fixture
def tensors():
    return tiny_tensors(np.random.default_rng(0))


@pytest.fixture
def checkpoint(config_file, tensors):
    """Write `tensors`, as they are by then, beside such a config."""

    def write(**changes):
        folder = config_file(**changes).parent
        save_file(tensors, folder / "model.safetensors")
        return folder

    return write
