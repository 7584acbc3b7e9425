"""Replacing an export: beside the user's files, beside other writers, and when killed."""

import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
from models import DENSE, PARITY

import lowering
from lowering.exporting.output_folder import export_folder
from lowering.storage import staging

RIFTCO = PARITY / "riftco-small"


def tree(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def killed_at(rename, work):
    """Do the work in a child that dies before that rename. Return whether it got so far."""
    if not (child := os.fork()):
        count, real = itertools.count(), Path.rename
        Path.rename = lambda *paths: os._exit(9) if next(count) == rename else real(*paths)
        try:
            work()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def copy_as_export(source, out):
    with export_folder(out, True, 0) as new:
        shutil.copytree(source, new, dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "added_tokens.json"])
def test_a_text_file_that_the_user_added_is_kept_and_governs_no_new_model(tmp_path, name):
    out = lowering.export(RIFTCO, tmp_path / "out")
    for round in (1, 2):
        (out / name).write_text(f"mine {round}")
        with pytest.warns(UserWarning, match=f"moved to .*replaced-{round}/{name}"):
            lowering.export(DENSE, out, force=True, random_weights=0)
        assert not (out / name).exists()
    assert [(out / f"replaced-{n}" / name).read_text() for n in (1, 2)] == ["mine 1", "mine 2"]


def test_a_file_that_the_user_edited_is_kept(talker, tmp_path):
    source = talker()
    template = lowering.export(source, tmp_path / "out") / "chat_template.jinja"
    true = template.read_text()
    template.write_text(true.upper())
    with pytest.warns(UserWarning, match="chat_template.jinja"):
        lowering.export(source, tmp_path / "out", force=True)
    assert template.read_text() == true
    assert tree(tmp_path / "out" / "replaced-1") == {template.name: true.upper().encode()}


@pytest.mark.parametrize("exists", [True, False])
def test_of_several_forced_writers_one_wins_whole(exported, talker, tmp_path, exists):
    sources = [exported(RIFTCO), exported(DENSE, "onnx"), lowering.export(talker(), tmp_path / "t")]
    ready = Barrier(len(sources))

    def write(source, out):
        with export_folder(out, True, 0) as new:
            shutil.copytree(source, new, dirs_exist_ok=True)
            ready.wait(30)

    for round in range(10):
        out = tmp_path / "outs" / str(round)
        if exists:
            shutil.copytree(sources[0], out)
        with ThreadPoolExecutor(len(sources)) as pool:
            list(pool.map(write, sources, itertools.repeat(out)))
        assert tree(out) in list(map(tree, sources))
    assert len(list(out.parent.iterdir())) == 10


@pytest.mark.filterwarnings("ignore:your")
def test_a_swap_that_is_killed_at_any_point_can_be_tried_again(exported, talker, tmp_path):
    old, new = lowering.export(talker(), tmp_path / "old"), exported(RIFTCO)
    mine = {"notes.txt": b"mine", "replaced-1/added_tokens.json": b"{}"}
    for rename in itertools.count():
        out = shutil.copytree(old, tmp_path / f"out{rename}")
        (out / "notes.txt").write_text("mine")
        (out / "added_tokens.json").write_text("{}")
        if not killed_at(rename, lambda out=out: copy_as_export(new, out)):
            break
        killed_at(1, lambda out=out: copy_as_export(new, out))  # and again, while it recovers
        copy_as_export(new, out)
        assert tree(out) == tree(new) | mine
    assert rename > 10


def test_a_save_that_is_killed_at_any_point_can_be_tried_again(tmp_path):
    trainer = lowering.Trainer(RIFTCO, threads=1)
    wanted = tree(trainer.save(tmp_path / "whole"))
    for rename in itertools.count():
        (out := tmp_path / str(rename)).mkdir()
        if not killed_at(rename, lambda out=out: trainer.save(out)):
            break
        assert tree(trainer.save(out)) == wanted
    assert rename >= len(wanted)


def test_a_list_of_moves_that_came_with_a_folder_moves_nothing_outside_it(tmp_path):
    (left := tmp_path / "out" / ".lowering-partial-0").mkdir(parents=True)
    (tmp_path / "mine").write_text("mine")
    (left / "moves.json").write_text(json.dumps([["taken", "../mine"]]))
    with staging.held(tmp_path / "out"):
        pass
    assert tree(tmp_path) == {"mine": b"mine"}


@pytest.mark.filterwarnings("ignore:your")
def test_an_edited_graph_is_kept_with_its_weights(tmp_path):
    out = lowering.export(RIFTCO, tmp_path / "out")
    (out / "model.onnx").write_bytes(b"edited")
    mine = {name: content for name, content in tree(out).items() if name.startswith("model.")}
    lowering.export(DENSE, out, force=True, random_weights=0)
    assert tree(out / "replaced-1") == mine


@pytest.mark.filterwarnings("ignore:your")
def test_an_edit_of_the_same_size_is_kept_where_no_checksum_was_recorded(tmp_path):
    released = PARITY.with_name("formats") / "0.1.0" / "looped-ort"
    config = (
        shutil.copytree(released, tmp_path / "out", copy_function=shutil.copy) / "genai_config.json"
    )
    config.write_text(edited := config.read_text().replace("128", "100"))
    os.utime(config, (0, config.stat().st_mtime + 60))
    lowering.export(RIFTCO, config.parent, force=True)
    assert tree(config.parent / "replaced-1") == {config.name: edited.encode()}
