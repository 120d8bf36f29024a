"""Downloads, from a stand-in for the hubs on the loopback address."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from huggingface_hub import constants, file_download, hf_hub_download

from compression_core.errors import InputError
from compression_core.models import hub as hubs
from compression_core.models.source import open_source

NAME, COMMIT, TAGGED = "someone/tiny", "1" * 40, "2" * 40


@pytest.fixture
def folder(tmp_path):
    """A cased model."""
    folder = tiny.write_checkpoint(tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` as someone/tiny and under /files, and the folder "v1" beside it as that tag.

    `failures` gives a file's name the statuses of its next requests. `fetched` has the files that were sent whole.
    """
    state = SimpleNamespace(up=True, ranges=True, failures={}, cut=None, fetched=[], sent=Counter())
    commits = {"main": COMMIT, COMMIT: COMMIT, "v1": TAGGED, TAGGED: TAGGED}
    folders = {COMMIT: folder, TAGGED: tmp_path / "v1"}

    def find(path):
        """Return the status, the commit and the body for a path."""
        if path.startswith(f"/api/models/{NAME}"):
            if not (commit := commits.get(path.partition("/revision/")[2] or "main")):
                return "RevisionNotFound", COMMIT, b""
            files = [{"rfilename": str(file.relative_to(folders[commit]))} for file in folders[commit].rglob("*")]
            return 200, commit, json.dumps({"id": NAME, "sha": commit, "siblings": files}).encode()
        revision, _, name = path.replace("/files/", "main/").removeprefix(f"/{NAME}/resolve/").partition("/")
        if revision not in commits:
            return "RepoNotFound", COMMIT, b""
        file = folders[commits[revision]] / name
        return (200, commits[revision], file.read_bytes()) if file.is_file() else ("EntryNotFound", COMMIT, b"")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name, (status, commit, body) = self.path.rpartition("/")[2], find(self.path)
            headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
            if not state.up or state.failures.get(name):
                status, body = state.failures[name].pop() if state.up else 503, b""
            if isinstance(status, str):
                status, headers["X-Error-Code"] = 403 if status == "GatedRepo" else 404, status
            elif status == 200 and state.ranges and "Range" in self.headers:
                first, last = self.headers["Range"].removeprefix("bytes=").split("-")
                status, headers["Content-Range"] = 206, f"bytes {first}-{last}/{len(body)}"
                body = body[int(first) : int(last or len(body)) + 1]
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            return name, body

        def do_GET(self):
            name, body = self.do_HEAD()
            state.fetched += [] if "Range" in self.headers else [name]
            state.sent[name] += len(body)
            self.wfile.write(body[: len(body) // 2] if name == state.cut else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.address = f"http://127.0.0.1:{server.server_port}"
        template = state.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", state.address)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hubs, "RETRY_WAITS_S", (0, 0))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert file_download.hf_hub_url(NAME, "config.json").startswith(state.address)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


def is_cased(source):
    return source.tokenizer.encode("Good").tokens[1] == "[UNK]"


@pytest.mark.parametrize("name", ["./gone", "/no/such/model", "a/b/c", "~/gone", "gone/", "my model", ""])
def test_a_missing_path_fails_without_the_network(hub, name):
    with pytest.raises(InputError, match="does not exist"):
        open_source(name)
    assert hub.fetched == []


def test_weights_are_downloaded_only_when_needed(hub, folder):
    (folder / "pytorch_model.bin").write_bytes(b"the same weights, pickled")
    source = open_source(NAME)
    fingerprint = source.fingerprint()
    assert "model.safetensors" not in hub.fetched
    assert source.weight_files()[0].read_bytes() == (folder / "model.safetensors").read_bytes()
    assert "pytorch_model.bin" not in hub.fetched
    assert source.fingerprint() == fingerprint


def test_a_cached_model_opens_when_the_hub_is_down(hub):
    open_source(NAME)
    hub.up = False
    assert is_cased(open_source(NAME, dry_run=True))
    with pytest.raises(InputError, match="not in the cache"):
        open_source(NAME)
    hub.up = True
    files = open_source(NAME).weight_files()
    hub.up = False
    assert open_source(NAME).weight_files() == files


def test_a_wrong_name_is_told_from_a_hub_that_is_down(hub):
    with pytest.raises(InputError, match="check the spelling"):
        open_source("someone/tinny")
    hub.up = False
    with pytest.raises(InputError, match="cannot be reached"):
        open_source(NAME)


@pytest.mark.parametrize("file", ["tiny", "config.json", "tokenizer_config.json", "model.safetensors"])
def test_a_429_is_retried_and_then_named(hub, file):
    hub.failures[file] = [429] * 20
    with pytest.raises(InputError, match="HTTP 429"):
        open_source(NAME).weight_files()
    hub.failures[file] = [429] * 2
    source = open_source(NAME)
    assert is_cased(source)
    assert source.weight_files()[0].is_file()


def test_a_gated_model_is_named(hub):
    hub.failures["config.json"] = ["GatedRepo"]
    with pytest.raises(InputError, match="gated model"):
        open_source(NAME)


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_download_that_failed_half_way_is_not_used_offline(hub, revision):
    hub.failures["vocab.txt"] = [429] * 3
    for hub.up, message in ((True, "HTTP 429"), (False, "cannot be reached")):
        with pytest.raises(InputError, match=message):
            open_source(NAME, revision=revision, dry_run=True)


def test_another_programs_cache_is_used_offline_only_with_the_tokenizers_settings(hub):
    for file in ("config.json", "vocab.txt", "model.safetensors"):
        hf_hub_download(NAME, file)
    hub.up = False
    with pytest.raises(InputError, match=r"tokenizer_config\.json of someone/tiny is not in the cache"):
        open_source(NAME)
    hub.up = True
    hf_hub_download(NAME, "tokenizer_config.json")
    hub.up = False
    assert is_cased(open_source(NAME))


def test_a_revision_and_a_subfolder(hub, folder, tmp_path):
    tiny.write_checkpoint(tmp_path / "v1" / "small", layers=1)
    tiny.write_checkpoint(folder / "other", seed=1)
    assert open_source(NAME, subfolder="other").fingerprint() != open_source(NAME).fingerprint()
    for hub.up in (True, False):
        source = open_source(NAME, revision="v1", subfolder="small")
        assert source.weight_files()[0].read_bytes() == (tmp_path / "v1/small/model.safetensors").read_bytes()
    hub.up = True
    with pytest.raises(InputError, match="give --model_subfolder one of small"):
        open_source(NAME, revision="v1")
    with pytest.raises(InputError, match='no revision "v2"'):
        open_source(NAME, revision="v2")


@pytest.mark.parametrize(
    ("file", "ranges", "header"),
    [
        ("model.safetensors", True, True),
        ("pytorch_model.bin", True, True),
        ("model_state.pdparams", True, False),
        ("model.safetensors", False, False),
    ],
)
def test_the_heads_shape_is_read_from_the_hub(hub, folder, file, ranges, header):
    tiny.write_checkpoint(folder, labels="abc", hidden=256, neurons=1024)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"id2label": None}))
    if file != "model.safetensors":
        tiny.pickle_weights(folder, file)
    hub.ranges = ranges
    assert len(open_source(NAME, dry_run=True).labels) == (3 if header else 2)
    assert file not in hub.fetched
    assert len(open_source(NAME).labels) == 3
    assert (hub.sent[file] < (folder / file).stat().st_size / 3) == header


def test_an_adapter_and_its_base_model_may_each_be_on_the_hub(hub, folder, tmp_path):
    local = tiny.write_adapter(tmp_path / "adapter", folder)
    wanted = open_source(local).weights()
    tiny.write_adapter(tmp_path / "v1", NAME)
    for source in (open_source(tmp_path / "v1"), open_source(NAME, revision="v1")):
        assert (len(source.labels), is_cased(source)) == (3, True)
        np.testing.assert_equal(vars(source.weights()), vars(wanted))


def test_a_paddlenlp_name(hub, folder, monkeypatch):
    from paddlenlp.transformers import ErnieModel, ErnieTokenizer

    name = "ernie-3.0-tiny-nano-v2-zh"
    (folder / "ernie.pdparams").write_bytes(b"weights")
    for owner, key, file in [
        (ErnieTokenizer, "vocab_file", "vocab.txt"),
        (ErnieModel, "model_state", "ernie.pdparams"),
    ]:
        monkeypatch.setitem(owner.pretrained_resource_files_map[key], name, f"{hub.address}/files/{file}")
    hub.up = False
    with pytest.raises(InputError, match=f"{name} could not be downloaded"):
        open_source(name)
    hub.up, hub.failures["vocab.txt"] = True, [429] * 3
    with pytest.raises(InputError, match="HTTP 429"):
        open_source(name)
    hub.cut = "vocab.txt"
    with pytest.raises(InputError, match="could not be downloaded"):
        open_source(name)
    hub.cut, hub.failures["vocab.txt"] = None, [429] * 2
    source = open_source(name)
    assert source.tokenizer.get_vocab_size() == len(tiny.vocabulary())
    assert (source.family.name, source.head_kind, source.encoder_config.heads) == ("ernie", None, (12,) * 4)
    assert source.tokenizer.encode("Good").tokens == ["[CLS]", "good", "[SEP]"]
    assert "ernie.pdparams" not in hub.fetched
    assert source.weight_files()[0].read_bytes() == b"weights"
