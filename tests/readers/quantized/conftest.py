import numpy as np
import pytest
from readers.quantized.writing import Checkpoint


@pytest.fixture
def random():
    return np.random.default_rng(1)


@pytest.fixture
def model(tmp_path):
    return Checkpoint(tmp_path / "model")
