import functools
import gc
import os

import pytest
from huggingface_hub import snapshot_download
from models import DENSE, RUNTIMES, drawn, save_checkpoint
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import lowering
from lowering.model.spec import BaseSpec
from lowering.runtime.binding import Binding


def pytest_configure():
    """Workers inherit this. They fill the cores, so NumPy's and torch's threads would only spin."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """Graphs are garbage with cycles, and each sweep for them would walk torch and transformers."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """(source, target, precision) -> an export's folder, made once. Tests must not change it."""

    @functools.cache
    def export(source, target="cpu", precision="keep"):
        seed = 0 if isinstance(source, BaseSpec) else None
        folder = tmp_path_factory.mktemp("export")
        return lowering.export(source, folder, target, precision, random_weights=seed)

    yield export
    export.cache_clear()


@pytest.fixture(scope="session", params=RUNTIMES)
def opened(request, exported):
    """(source, precision) -> a Session, in each of the ways that a model can run."""
    target, open_folder = RUNTIMES[request.param]

    @functools.cache
    def open_session(source, precision="keep"):
        return open_folder(exported(source, target, precision))

    return open_session


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each run of a graph that updates its caches in place."""
    sizes, run = [], Binding.run
    monkeypatch.setattr(Binding, "run", lambda *a: sizes.append(a[1]["input_ids"].size) or run(*a))
    return sizes


@pytest.fixture
def talker(tmp_path):
    """(spec) -> a random checkpoint whose tokens are the printable ASCII characters."""

    def save(spec=DENSE, weights=None, end_tokens=()):
        folder = save_checkpoint(tmp_path / "talker", spec, weights or drawn(spec))
        characters = {chr(32 + token): token for token in range(95)}
        tokenizer = Tokenizer(models.BPE(characters, []))
        tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
        tokenizer.decoder = decoders.Fuse()
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "generation_config.json").write_text(f'{{"eos_token_id": {list(end_tokens)}}}')
        template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
        (folder / "chat_template.jinja").write_text(template)
        return folder

    return save


@pytest.fixture(scope="session")
def smol():
    """The folder of a real checkpoint."""
    patterns = ["*.json", "model.safetensors"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
