import contextlib
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from readers.gguf.writing import converted, write_parts
from readers.tiny import CONFIG, arrays, load, refusal

from lowering import LoweringError
from lowering.readers.folder import Folder
from lowering.readers.gguf.header import read_header


@pytest.fixture
def expected(checkpoint, tmp_path):
    """The tiny model's weights, from a checkpoint that is then removed."""
    weights = arrays(checkpoint())
    (tmp_path / "model.safetensors").unlink()
    return weights


@pytest.fixture
def parts(tmp_path, tensors):
    return write_parts(tmp_path, *converted(CONFIG, tensors), count=3)


def test_the_header_is_what_the_gguf_package_reads(gguf_file):
    metadata = {
        "a": ["é", "", "你"],
        "b": [0.5, -2.0],
        "c": True,
        "d": -3,
        "general.alignment": 256,
    }
    path = gguf_file(metadata)
    header = read_header(Folder("", path.parent), path.name)
    assert header.metadata.items() >= metadata.items()
    assert [(name, one.offset, one.shape) for name, one in header.tensors.items()] == [
        (one.name, one.data_offset, one.data.shape) for one in gguf.GGUFReader(path).tensors
    ]


def test_a_folder_with_one_gguf_and_no_other_weights_stands_for_it(expected, gguf_file, tmp_path):
    gguf_file()
    (tmp_path / "mmproj-F16.gguf").touch()
    np.testing.assert_equal(arrays(tmp_path), expected)


def test_a_folder_with_several_ggufs_lists_them(gguf_file, tmp_path):
    path = gguf_file()
    (tmp_path / "other.gguf").touch()
    assert refusal(tmp_path).endswith(f"name one of these:\n  {tmp_path / 'other.gguf'}\n  {path}")


def test_safetensors_go_before_a_gguf_beside_them(checkpoint, tmp_path):
    (tmp_path / "broken.gguf").touch()
    assert load(checkpoint())[0].block_count == 2


def test_a_file_is_known_by_its_first_bytes(expected, gguf_file, tmp_path):
    np.testing.assert_equal(arrays(gguf_file().rename(tmp_path / "sha256-0a1b")), expected)


def test_any_part_or_their_folder_gives_the_whole_model(expected, parts, tmp_path):
    assert len(parts) == 3
    for source in (*parts, tmp_path):
        np.testing.assert_equal(arrays(source), expected)


def test_a_missing_part_is_named(parts):
    parts[1].unlink()
    assert f"{parts[1].name} is missing" in refusal(parts[2])


def test_a_part_under_another_name_is_refused(parts):
    parts[1].replace(parts[2])
    parts[1].write_bytes(parts[2].read_bytes())
    assert f"{parts[2]}: split.no is 1, but the parts make it 2" in refusal(parts[0])
    assert "split.count (3) makes it one of" in refusal(parts[0].rename(parts[0].with_stem("a")))


@pytest.mark.parametrize("length", [4, 10, 30, 300, 1200, 3000, -1])
def test_a_file_that_is_cut_off_is_named(gguf_file, length):
    path = gguf_file()
    path.write_bytes(path.read_bytes()[:length])
    assert refusal(path).startswith(f"{path}: is cut off")


def test_a_file_that_shrinks_while_it_is_open_is_named(gguf_file):
    head = load(path := gguf_file())[1]["language_model_head.weight"]
    path.write_bytes(b"")
    with pytest.raises(LoweringError, match=r"tiny\.gguf: cannot be read \(it was cut off"):
        head.whole()


def start(tensors, keys, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + rest


def tensor(name=b"t", size=32, kind=0, offset=0):
    return struct.pack("<Q1sIQIQ", 1, name, 1, size, kind, offset)


BROKEN = [
    (b"", "is not a GGUF file"),
    (b"<!DOCTYPE html>", "is not a GGUF file: it starts with b'<!DO'"),
    (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    (start(0, 0, version=1), "GGUF version 1 is not supported"),
    (start(2**60, 0), "claims 1,152,921,504,606,846,976 tensors"),
    (start(0, 2**60), "claims 1,152,921,504,606,846,976 metadata keys"),
    (start(0, 1, struct.pack("<Q", 2**60)), "is cut off or damaged"),
    (start(0, 1, struct.pack("<Q1sIIQ", 1, b"k", 9, 8, 2**40)), "claims 1,099,511,627,776 items"),
    (start(0, 1, struct.pack("<Q1sIIQ", 1, b"k", 9, 9, 1)), "k has values of type 9"),
    (start(0, 2, bytes(26)), "has the key '' twice"),
    (start(2, 0, tensor() * 2), "has the tensor 't' twice"),
    (start(1, 0, struct.pack("<Q1sI", 1, b"t", 2**31)), "tensor t has 2147483648 axes"),
    (start(1, 0, tensor(kind=999)), "tensor t has the unknown type 999"),
    (start(1, 0, tensor(size=33, kind=8)), "tensor t of shape [33] is not whole Q8_0 blocks"),
    (start(1, 0, tensor(size=2**62)), "is cut off at 57 bytes, before the end of tensor t"),
    (start(2, 0, tensor() + tensor(b"u", offset=32) + bytes(999)), "tensor u overlaps"),
]


@pytest.mark.parametrize(("content", "fault"), BROKEN, ids=[fault for _, fault in BROKEN])
def test_a_broken_header_is_refused_with_its_fault(tmp_path, content, fault):
    (path := tmp_path / "model.gguf").write_bytes(content)
    assert refusal(path).startswith(f"{path}: {fault}")


def test_a_big_endian_file_is_refused(gguf_file):
    assert "is big-endian" in refusal(gguf_file(endianess=gguf.GGUFEndian.BIG))


def test_no_damaged_byte_in_the_header_gives_a_traceback(gguf_file):
    path, random = gguf_file(), np.random.default_rng(0)
    content = path.read_bytes()
    for at in random.choice(gguf.GGUFReader(path).data_offset, 300, replace=False):
        path.write_bytes(content[:at] + random.bytes(1) + content[at + 1 :])
        with contextlib.suppress(LoweringError):
            arrays(path)


def test_only_the_rows_asked_for_are_read(gguf_file):
    tall = np.ones((100_000, 24), np.float32)
    path = gguf_file({}, {"token_embd.weight": tall, "output.weight": tall})
    tracemalloc.start()
    load(path)[1]["language_model_head.weight"].rows(50_000, 50_010)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tall.nbytes / 10
