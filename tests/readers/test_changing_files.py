"""A source that changes while it is read gives a refusal, never a blend of two checkpoints."""

import json
import os
import resource
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from readers.gguf.writing import converted, write_file, write_parts
from readers.tiny import CONFIG, INDEX, arrays, load, tiny_tensors, write_shards
from safetensors.numpy import save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE

import lowering

CHANGED = "changed while the model was being read|cut off after it was opened"
WRITERS = {
    "single": lambda folder, tensors: save_file(tensors, folder / "model.safetensors"),
    "shards": write_shards,
    "gguf": lambda folder, tensors: write_file(folder / "a.gguf", *converted(CONFIG, tensors)),
    "parts": lambda folder, tensors: write_parts(folder, *converted(CONFIG, tensors), count=2),
}


def write(folder, kind, seed):
    """Checkpoints of two seeds differ in their weights, config and tokenizer, but in no size."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({**CONFIG, "rope_theta": 100 + seed}))
    (folder / "tokenizer.json").write_text(Tokenizer(BPE({"ab"[seed]: 0}, [])).to_str())
    WRITERS[kind](folder, tiny_tensors(np.random.default_rng(seed)))
    return folder


def rewrite_keeping_times(new, old):
    times = old.stat()
    with old.open("r+b") as file:
        file.write(new.read_bytes())
    os.utime(old, ns=(times.st_atime_ns, times.st_mtime_ns))


def export_during(change, source, out):
    changes = [change]
    lowering.export(source, out, "onnx", progress=lambda *_: changes and changes.pop()())


@pytest.mark.parametrize(
    "replace",
    [os.replace, shutil.copyfile, rewrite_keeping_times, lambda new, old: old.write_bytes(b"")],
    ids=["renamed", "copied", "rewritten", "emptied"],
)
@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("single", "model.safetensors"),
        ("single", "config.json"),
        ("single", "tokenizer.json"),
        ("shards", "two.safetensors"),
        ("shards", INDEX),
        ("gguf", "a.gguf"),
        ("parts", "split-00002-of-00002.gguf"),
    ],
)
def test_a_file_that_is_replaced_during_an_export_is_named(tmp_path, kind, file, replace):
    old, new = write(tmp_path / "old", kind, 0), write(tmp_path / "new", kind, 1)
    with pytest.raises(lowering.LoweringError, match=f"{file}: .*({CHANGED})"):
        export_during(lambda: replace(new / file, old / file), old, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_link_that_moves_to_another_checkpoint_is_refused(tmp_path):
    for link, seed in (("latest", 0), ("next", 1)):
        (tmp_path / link).symlink_to(write(tmp_path / f"step-{seed}", "shards", seed))
    latest = tmp_path / "latest"
    with pytest.raises(lowering.LoweringError, match=CHANGED):
        export_during(lambda: (tmp_path / "next").replace(latest), latest, tmp_path / "out")


def test_a_template_that_appears_during_an_export_is_named(tmp_path):
    old = write(tmp_path / "old", "single", 0)
    with pytest.raises(lowering.LoweringError, match=r"chat_template\.jinja: changed"):
        export_during((old / "chat_template.jinja").touch, old, tmp_path / "out")


@pytest.mark.parametrize("kind", WRITERS)
def test_each_file_is_opened_once_and_closed_afterwards(tmp_path, monkeypatch, kind):
    source, opened, real_open = write(tmp_path / "old", kind, 0), Counter(), os.open

    def counted(path, *arguments, **options):
        opened[str(path)] += 1
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", counted)
    lowering.export(source, tmp_path / "out", "onnx")
    assert {opened[path] for path in opened if path.endswith((".safetensors", ".gguf"))} == {1}
    assert not [file for file in psutil.Process().open_files() if str(source) in file.path]


def test_threads_read_more_shards_than_a_process_may_hold_open(config_file, tensors):
    first = {name: values for name, values in tensors.items() if ".layers.0." in name}
    for layer in range(2, 40):
        tensors |= {name.replace(".0.", f".{layer}."): one + layer for name, one in first.items()}
    folder = config_file(num_hidden_layers=40).parent
    write_shards(folder, tensors, [f"{shard}.safetensors" for shard in range(len(tensors))])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        weights = load(folder)[1]
        with ThreadPoolExecutor(8) as threads:
            read = dict(
                zip(weights, threads.map(lambda one: one.whole(), weights.values()), strict=True)
            )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    save_file(tensors, folder / "model.safetensors")
    np.testing.assert_equal(read, arrays(folder))
