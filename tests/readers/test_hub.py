"""The real client, against a hub that the test serves on the loopback interface."""

import hashlib
import json
import re
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants, errors, hf_hub_download
from readers.gguf.writing import converted, write_file, write_parts
from readers.tiny import CONFIG, INDEX, arrays, load, refusal, spec_of, write_shards
from safetensors.numpy import save
from tokenizers import Tokenizer
from tokenizers.models import BPE

import lowering
from lowering.readers import read
from lowering.readers.hub import open_snapshot
from lowering.readers.validation import validated_spec
from lowering.tools.commands.check import check
from lowering.tools.verify.verification import verify

MODEL = "maker/tiny"
SHARDS = ("one.safetensors", "two[2].safetensors")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.heads, self.downloads, self.error = {}, {}, [], None
        self.gated, self.busy = False, Counter()
        """`busy` says how many requests with a word in their path get a 503."""

    def commit(self, files, branch="main"):
        self.heads[branch] = f"{len(self.commits):040}"
        self.commits[branch] = self.commits[self.heads[branch]] = files


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        busy = next((word for word in +hub.busy if word in path), None)
        match re.sub(r"/maker/\w+", "", path).split("/")[1:]:
            case _ if busy:
                hub.busy[busy] -= 1
                self.answer(503, b"", {})
            case ["resolve", *_] if hub.gated:
                self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
            case _ if hub.error:
                self.answer(401, b"", {"X-Error-Code": hub.error})
            case ["api", "models", "tree", commit, *_]:
                listing = [
                    {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                    for name, content in hub.commits[commit].items()
                ]
                self.answer(200, json.dumps(listing).encode(), {})
            case ["api", "models", *parts]:
                revision = "/".join(parts[1:]) or "main"
                if revision in hub.commits:
                    model = {"id": MODEL, "sha": hub.heads.get(revision, revision)}
                    self.answer(200, json.dumps(model).encode(), {})
                else:
                    self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            case ["resolve", commit, *parts] if "/".join(parts) not in hub.commits[commit]:
                commit = hub.heads.get(commit, commit)
                self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            case ["resolve", commit, *parts]:
                content = hub.commits[commit]["/".join(parts)]
                if stretch := self.headers["Range"]:
                    first, last = map(int, stretch.removeprefix("bytes=").split("-"))
                    content = content[first : last + 1]
                elif self.command == "GET":
                    hub.downloads.append("/".join(parts))
                headers = {"X-Repo-Commit": hub.heads.get(commit, commit), "ETag": digest(content)}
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


TEXT = {
    "tokenizer.json": Tokenizer(BPE({"a": 0, "b": 1}, [])).to_str().encode(),
    "tokenizer_config.json": b'{"eos_token": "b"}',
    "chat_template.jinja": b"{{ messages[0].content }}",
    "tokenizer.model": b"unused",
}
MODEL_FILES = ["config.json", INDEX, *SHARDS, "generation_config.json", *list(TEXT)[:3]]


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def theta_of(tmp_path):
    """Export a model, and give the setting by which these tests tell its versions apart."""

    def export(source, **options):
        folder = lowering.export(source, tmp_path / "export", "onnx", force=True, **options)
        return json.loads((folder / "lowering.json").read_text())["spec"]["rope_theta"]

    return export


def with_theta(hub, theta):
    config = json.dumps({**CONFIG, "rope_theta": theta}).encode()
    return hub.commits["main"] | {"config.json": config}


def cache_as_other_tools_do(files):
    """They fetch file by file, which keeps no list of the model's files."""
    for file in files:
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(MODEL, file)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("absent", ["config.json", SHARDS[0], *MODEL_FILES[4:]])
def test_a_partly_filled_cache_is_refused_offline_by_name(
    hub, go_offline, theta_of, listed, absent
):
    hub.commit(hub.commits["main"] | TEXT)
    cache_as_other_tools_do(file for file in MODEL_FILES if file != absent)
    if listed:
        open_snapshot(MODEL, "", None)
    go_offline()
    with pytest.raises(lowering.LoweringError, match=f"^{MODEL}: the cache lacks {absent},"):
        theta_of(MODEL)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("has_template", [True, False])
def test_a_cache_that_lacks_only_unused_files_exports(hub, go_offline, listed, has_template):
    files = hub.commits["main"] | TEXT
    hub.commit({name: files[name] for name in files if has_template or "template" not in name})
    cache_as_other_tools_do(MODEL_FILES)
    if listed:
        open_snapshot(MODEL, "", None)
    go_offline()
    text = read(MODEL).text()
    assert (text.end_tokens, "chat_template.jinja" in text.files) == ((1, 5), has_template)
    assert load(MODEL)[1]


@pytest.mark.parametrize(
    ("use", "theta"),
    [
        (lambda export: check(MODEL), 1e4),
        (lambda export: export(MODEL, random_weights=0), 1e4),
        (lambda export: export(MODEL), 7),
    ],
    ids=["check", "random weights", "export"],
)
def test_a_new_commit_replaces_the_cached_model_only_once_it_is_whole(
    hub, go_offline, theta_of, use, theta
):
    theta_of(MODEL)
    hub.commit(with_theta(hub, 7))
    use(theta_of)
    go_offline()
    assert theta_of(MODEL) == theta


def test_a_revision_is_a_branch_or_a_commit_online_and_offline(hub, go_offline, theta_of):
    hub.commit(with_theta(hub, 7), "refs/pr/1")
    hub.commit(with_theta(hub, 8), "old")
    expected = {"refs/pr/1": 7, hub.heads["old"]: 8, None: 1e4}
    assert {revision: theta_of(MODEL, revision=revision) for revision in expected} == expected
    go_offline()
    assert {revision: theta_of(MODEL, revision=revision) for revision in expected} == expected


def test_verify_and_the_trainer_take_a_revision(hub, theta_of, tmp_path):
    hub.commit(with_theta(hub, 7), "v2")
    theta_of(MODEL, revision="v2")
    assert verify(tmp_path / "export", MODEL, revision="v2", threads=1).passed
    assert lowering.Trainer(MODEL, revision="v2").spec.rope_theta == 7


def test_a_revision_that_means_nothing_is_refused(hub, published):
    for source, revision in [(MODEL, "v9"), (MODEL, "../v9"), (published, "main")]:
        with pytest.raises(lowering.LoweringError, match=f"revision .?'{revision}'"):
            read(source, revision)


def test_a_subfolder_is_read_like_a_repository(hub, go_offline, theta_of):
    inner = {f"runs/step-2/{name}": content for name, content in with_theta(hub, 7).items()}
    hub.commit(hub.commits["main"] | inner)
    assert theta_of(f"{MODEL}/runs/step-2") == 7
    assert all(file.startswith("runs/step-2/") for file in hub.downloads)
    assert refusal(f"{MODEL}/runs/step-3").startswith(f"{MODEL}: has no folder runs/step-3")
    go_offline()
    assert theta_of(f"{MODEL}/runs/step-2/") == 7


@pytest.mark.parametrize("word", ["/revision/", "/tree/", "/resolve/"])
def test_a_busy_hub_is_asked_again(hub, monkeypatch, theta_of, word):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    for theta in (7, 8):  # with an empty cache, and then with one that is out of date
        hub.commit(with_theta(hub, theta))
        hub.busy[word] = 3
        assert theta_of(MODEL) == theta
        assert not +hub.busy


def test_a_hub_that_stays_down_leaves_the_cache_or_a_refusal(hub, monkeypatch, theta_of):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    theta_of(MODEL)
    hub.busy["/"] = 99
    assert theta_of(MODEL) == 1e4
    assert "503" in refusal("maker/other")


def test_an_adapter_and_its_base_come_from_their_own_revisions(hub, go_offline, theta_of, tensors):
    module = "model.layers.0.self_attn.q_proj"
    factors = {"A": np.ones((1, 24), "f4"), "B": np.ones((24, 1), "f4")}
    stored = {f"base_model.model.{module}.lora_{key}.weight": factors[key] for key in factors}
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": [module]}
    config |= {"base_model_name_or_path": MODEL, "revision": "base"}
    hub.commit(with_theta(hub, 7), "base")
    hub.commit(
        {
            "adapter_config.json": json.dumps(config).encode(),
            "adapter_model.safetensors": save(stored),
        }
    )
    check("maker/tuned")
    assert hub.downloads == ["adapter_config.json", "config.json"]
    assert theta_of("maker/tuned") == 7
    go_offline()
    query = arrays("maker/tuned")["blocks.0.attention.query.weight"]
    np.testing.assert_array_equal(query, tensors[f"{module}.weight"] + 2)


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
        ("/Q8_0", PARTS),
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


def test_a_gated_gguf_gets_the_advice_to_log_in(gguf_hub):
    gguf_hub.gated = True
    assert refusal(f"{MODEL}:F16").endswith("sign in with `hf auth login`")


@pytest.mark.parametrize("word", ["/revision/0", "/tree/", "/resolve/"])
def test_a_busy_hub_is_asked_again_for_a_ggufs_header(gguf_hub, monkeypatch, published, word):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    open_snapshot(MODEL, "", None)
    gguf_hub.busy[word] = 2
    assert spec_of(f"{MODEL}:F16") == spec_of(published)
    assert not +gguf_hub.busy
