import pytest
from readers.gguf.writing import converted, write_file
from readers.tiny import CONFIG


@pytest.fixture
def gguf_file(tmp_path, tensors):
    """Write the tiny Llama with some metadata and tensors changed. `...` removes either."""

    def write(metadata=(), changed_tensors=(), architecture="llama", **options):
        usual, stored = converted({**CONFIG, "model_type": architecture}, tensors)
        stored = {
            name: one for name, one in (stored | dict(changed_tensors)).items() if one is not ...
        }
        return write_file(tmp_path / "tiny.gguf", usual | dict(metadata), stored, **options)

    return write
