"""The real client, against a hub that the test serves on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants
from readers.gguf.writing import converted, write_file, write_parts
from readers.tiny import CONFIG, INDEX, arrays, load, refusal, spec_of, write_shards

from lowering.readers import read
from lowering.validation import validated_spec

MODEL = "maker/tiny"
SHARDS = ("one.safetensors", "two[2].safetensors")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.downloads, self.error = {}, [], None

    def commit(self, files):
        self.commits["main"] = self.commits[f"{len(self.commits):040}"] = files
        self.head = list(self.commits)[-1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        match path.replace(f"/{MODEL}", "").split("/")[1:]:
            case _ if hub.error:
                self.answer(401, b"", {"X-Error-Code": hub.error})
            case ["api", "models", "tree", commit, *_]:
                listing = [
                    {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                    for name, content in hub.commits[commit].items()
                ]
                self.answer(200, json.dumps(listing).encode(), {})
            case ["api", "models", *_]:
                self.answer(200, json.dumps({"id": MODEL, "sha": hub.head}).encode(), {})
            case ["resolve", commit, *parts]:
                content = hub.commits[commit]["/".join(parts)]
                if stretch := self.headers["Range"]:
                    first, last = map(int, stretch.removeprefix("bytes=").split("-"))
                    content = content[first : last + 1]
                elif self.command == "GET":
                    hub.downloads.append("/".join(parts))
                headers = {"X-Repo-Commit": commit, "ETag": digest(content)}
                self.answer(206 if stretch else 200, content, headers)
            case _:
                self.answer(404, b"", {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def published(config_file, tensors):
    folder = config_file().parent
    write_shards(folder, tensors, SHARDS)
    (folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    return folder


@pytest.fixture
def hub(published, tmp_path_factory, monkeypatch):
    unwanted = ["onnx/model.onnx", "consolidated.safetensors", "params.json", "pytorch_model.bin"]
    files = {path.name: path.read_bytes() for path in published.iterdir()}
    with Hub() as hub:
        hub.commit(files | dict.fromkeys(unwanted, b"unwanted"))
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


def test_files_download_only_when_they_are_needed(hub):
    source = read(MODEL)
    assert source.remote
    assert hub.downloads == ["config.json"]
    source.tensors(validated_spec(source.config))
    assert sorted(hub.downloads) == ["config.json", INDEX, *SHARDS]
    assert source.text().end_tokens == (5,)
    assert hub.downloads[4:] == ["generation_config.json"]


def test_later_downloads_come_from_the_configs_commit(hub):
    source = read(MODEL)
    hub.commit(hub.commits["main"] | {"generation_config.json": b'{"eos_token_id": 6}'})
    assert source.text().end_tokens == (5,)
    assert read(MODEL).text().end_tokens == (6,)


def test_a_cached_model_is_read_offline(hub, published, monkeypatch):
    arrays(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_equal(arrays(MODEL), arrays(published))


def test_weights_that_are_not_cached_are_refused_offline(hub, monkeypatch):
    read(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert refusal(MODEL).startswith(f"{MODEL}: ")


def test_a_slip_inside_a_local_folder_does_not_reach_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "maker").mkdir()
    assert refusal(MODEL).startswith(f"{MODEL}: no such file or folder")
    assert hub.downloads == []


def test_a_model_with_only_mistrals_layout_is_found(hub):
    params = {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 4, "vocab_size": 9}
    hub.commit({"params.json": json.dumps({**params, "norm_eps": 1e-5}).encode()})
    assert spec_of(MODEL).architecture == "mistral"


def test_pickled_weights_are_not_downloaded(hub):
    hub.commit({name: hub.commits["main"][name] for name in ("config.json", "pytorch_model.bin")})
    assert "pickled weights" in refusal(MODEL)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("error", "reason"),
    [("GatedRepo", "this model is gated"), ("RepoNotFound", "no such file or folder, and ")],
)
def test_a_model_that_the_hub_withholds_is_refused(hub, error, reason):
    hub.error = error
    assert refusal(MODEL).startswith(f"{MODEL}: {reason}")


PARTS = [f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.fixture
def gguf_hub(hub, tensors, tmp_path_factory):
    folder, contents = tmp_path_factory.mktemp("gguf"), converted(CONFIG, tensors)
    whole = write_file(folder / "tiny.gguf", *contents).read_bytes()
    parts = [part.read_bytes() for part in write_parts(folder, *contents, count=2)]
    unwanted = ["tiny-BF16.gguf", "mmproj-F16.gguf", "tiny-Q4_K_M.gguf", "config.json"]
    files = {
        "tiny.F16.gguf": whole,
        "tiny-q4_k.gguf": whole,
        **dict(zip(PARTS, parts, strict=True)),
    }
    hub.commit(files | dict.fromkeys(unwanted, b"unwanted"))
    return hub


@pytest.mark.parametrize(
    ("ending", "needed"),
    [
        ("/tiny.F16.gguf", ["tiny.F16.gguf"]),
        (":F16", ["tiny.F16.gguf"]),
        (":Q4_K", ["tiny-q4_k.gguf"]),
        (":q8_0", PARTS),
        (f"/{PARTS[1]}", PARTS),
    ],
)
def test_of_many_ggufs_only_the_named_one_downloads_and_only_for_its_weights(
    gguf_hub, published, monkeypatch, ending, needed
):
    assert load(MODEL + ending)[0] == spec_of(published)
    assert gguf_hub.downloads == []
    np.testing.assert_equal(arrays(MODEL + ending), arrays(published))
    assert sorted(gguf_hub.downloads) == needed
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_equal(arrays(MODEL + ending), arrays(published))


@pytest.mark.parametrize(
    ("ending", "fault"),
    [
        ("", "holds 5 GGUF models; name one of these:"),
        (":Q6_K", f"holds no GGUF model tagged Q6_K; name one of these:\n  {MODEL}/{PARTS[0]}"),
        (":tiny", "holds 5 GGUF models tagged tiny"),
        ("/other.gguf", "other.gguf is missing"),
    ],
)
def test_a_name_that_is_not_one_gguf_downloads_nothing(gguf_hub, ending, fault):
    assert refusal(MODEL + ending).startswith(f"{MODEL}: {fault}")
    assert gguf_hub.downloads == []


def test_a_gguf_that_is_not_cached_is_refused_offline(gguf_hub, monkeypatch):
    arrays(f"{MODEL}:F16")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert refusal(f"{MODEL}:Q4_K").startswith(f"{MODEL}/tiny-q4_k.gguf: cannot be read")


def test_a_repository_of_one_gguf_needs_no_tag(gguf_hub, published):
    gguf_hub.commit({name: gguf_hub.commits["main"][name] for name in ["config.json", *PARTS]})
    np.testing.assert_equal(arrays(MODEL), arrays(published))
