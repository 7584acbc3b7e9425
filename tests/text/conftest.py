import io
import json
import random
import shutil
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import snapshot_download

from lowering.text.collect import TEXT_FILES, collect_text_files

WORDS = ["the", "loop", "gate", "reads", "a", "cache", "of", "keys", "and", "values", "def", "x1"]
ODDITIES = [" ", " ", "  ", "\n", "\t", ".", "2048", "é", "你好", "😀", "👩‍💻", "\ufffd", "<", "|>"]


@pytest.fixture(scope="session")
def published_smollm():
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Path(snapshot_download(repository, allow_patterns=["config.json", *TEXT_FILES]))


@pytest.fixture
def smollm(published_smollm, tmp_path):
    """A copy that a test may change."""
    ignore = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(published_smollm, tmp_path / "smollm", ignore=ignore)


@pytest.fixture
def collected(tmp_path_factory):
    """(checkpoint) -> a folder with the text files that its export would hold."""

    def collect(source):
        folder = tmp_path_factory.mktemp("collected")
        for name, content in collect_text_files(source).files.items():
            (folder / name).write_bytes(content)
        return folder

    return collect


@pytest.fixture
def write_json():
    """Set keys in a JSON file, which need not exist."""

    def write(path, **values):
        earlier = json.loads(path.read_bytes()) if path.exists() else {}
        path.write_text(json.dumps(earlier | values, indent=1))

    return write


@pytest.fixture
def random_texts():
    def generate(*special_tokens):
        chance = random.Random(0)
        parts = [*WORDS, *ODDITIES, *special_tokens * 3]
        return ["".join(chance.choices(parts, k=chance.randrange(12))) for _ in range(300)]

    return generate


@pytest.fixture
def sentencepiece_folder(tmp_path, write_json):
    """A lone model, trained with Llama's options, and ChatML's tokens added as 320 and 321."""

    def make(dummy_prefix=True, training=None, **settings):
        chance = random.Random(0)
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(" ".join(chance.choices(WORDS, k=8)) for _ in range(100)),
            model_writer=model,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=dummy_prefix,
            num_threads=1,
            minloglevel=2,
            **training or {},
        )
        folder = tmp_path / "sentencepiece"
        folder.mkdir()
        (folder / "tokenizer.model").write_bytes(model.getvalue())
        added = {0: "<unk>", 1: "<s>", 2: "</s>", 320: "<|im_start|>", 321: "<|im_end|>"}
        flags = settings.pop("flags", {})
        usual = {
            "tokenizer_class": "LlamaTokenizer",
            "bos_token": "<s>",
            "eos_token": "</s>",
            "unk_token": "<unk>",
            "added_tokens_decoder": {
                token: {"content": content, "special": True, "normalized": False}
                | flags.get(content, {})
                for token, content in added.items()
            },
        }
        write_json(folder / "tokenizer_config.json", **usual | settings)
        return folder

    return make


@pytest.fixture
def converted_folder(sentencepiece_folder, tmp_path):
    """The same model as a tokenizer.json that adds BOS, as Llama 2 and Mistral ship it."""
    from transformers import LlamaTokenizer

    converted = LlamaTokenizer.from_pretrained(sentencepiece_folder(add_bos_token=True))
    converted.save_pretrained(tmp_path / "converted")
    return tmp_path / "converted"
