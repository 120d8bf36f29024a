"""What is learnt from a model's name or folder, and how a wrong one is refused."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import tiny
from huggingface_hub import constants, file_download

from compression_core.errors import InputError
from compression_core.models.source import open_source

COMMIT = "1" * 40


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint(tmp_path / "model")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A local hub that serves `folder` as someone/tiny, and its files under /files. The caches are empty."""
    state = SimpleNamespace(up=True, fetched=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file, body = folder / self.path.rpartition("/")[2], None
            if self.path == "/api/models/someone/tiny":
                files = [{"rfilename": path.name} for path in folder.iterdir()]
                body = json.dumps({"id": "someone/tiny", "sha": COMMIT, "siblings": files}).encode()
            elif self.path.startswith(("/someone/tiny/resolve/", "/files/")) and file.is_file():
                body = file.read_bytes()
            self.send_response(503 if not state.up else 404 if body is None else 200)
            body = body or b""
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return body

        def do_GET(self):
            state.fetched.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.address = f"http://127.0.0.1:{server.server_port}"
        template = state.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", state.address)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert file_download.hf_hub_url("someone/tiny", "config.json").startswith(state.address)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


def test_a_folder_is_described(tmp_path):
    labels = [f"label {index}" for index in range(12)]
    folder = tiny.write_checkpoint(tmp_path, "distilbert", labels=labels, layers=3, neurons=48)
    source = open_source(str(folder))
    assert (source.family.name, source.head_kind) == ("distilbert", "SequenceClassification")
    assert source.labels == tuple(labels)
    assert source.config["hidden_size"] == 32
    assert (source.shape.heads, source.shape.neurons, source.shape.head_size) == ((4,) * 3, (48,) * 3, 8)


@pytest.mark.parametrize("family", tiny.CLASSES)
def test_token_types_are_an_input_only_where_they_are_used(tmp_path, family):
    source = open_source(str(tiny.write_checkpoint(tmp_path, family)))
    assert ("token_type_ids" in source.input_names) == (family in ("bert", "ernie", "electra"))
    assert source.pad_token_id == (1 if "roberta" in family else 0)


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ({"head": None}, (None, (), None)),
        ({"head": "QuestionAnswering"}, ("QuestionAnswering", (), None)),
        ({"labels": ["score"]}, ("SequenceClassification", ("score",), "regression")),
        ({"labels": []}, ("SequenceClassification", ("LABEL_0", "LABEL_1"), None)),
        (
            {"labels": "ab", "problem_type": "multi_label_classification"},
            ("SequenceClassification", ("a", "b"), "multi_label_classification"),
        ),
    ],
)
def test_the_trained_head(tmp_path, written, wanted):
    source = open_source(str(tiny.write_checkpoint(tmp_path, **written)))
    assert (source.head_kind, source.labels, source.problem_type) == wanted


def test_opening_loads_no_framework_and_writes_nothing(folder):
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    script = (
        "import sys; from compression_core.models.source import open_source;"
        "open_source(sys.argv[1]).fingerprint(); print({'paddle', 'paddlenlp', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True).strip() == "set()"
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_the_fingerprint_follows_config_tokenizer_and_weights(folder):
    def fingerprint():
        return open_source(str(folder)).fingerprint()

    seen = [fingerprint()]
    assert fingerprint() == seen[0]
    tiny.write_checkpoint(folder, seed=1)
    seen.append(fingerprint())
    edit_config(folder, layer_norm_eps=1e-5)
    seen.append(fingerprint())
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert len({*seen, fingerprint()}) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, '"gpt2" is not supported.*bert, distilbert, roberta, xlm-roberta, ernie'),
        ({"position_embedding_type": "relative_key"}, 'position_embedding_type = "relative_key"'),
        ({"hidden_act": "swish"}, 'hidden_act = "swish"'),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"is_decoder": True}, "is_decoder"),
        ({"num_attention_heads": 5}, "num_attention_heads = 5"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": 20}, r"the tokenizer has \d+ tokens, but the embedding table only 20"),
        ({"format_version": 1}, "for serving only"),
    ],
)
def test_an_unsupported_config_is_refused(folder, changes, message):
    with pytest.raises(InputError, match=message):
        open_source(edit_config(folder, **changes))


@pytest.mark.parametrize(
    ("file", "message"),
    [("config.json", "no config.json"), ("vocab.txt", "no tokenizer"), ("model.safetensors", "no weights")],
)
def test_a_missing_file_is_named(folder, file, message):
    (folder / file).unlink()
    with pytest.raises(InputError, match=message):
        open_source(str(folder))


def test_a_broken_config_is_named(folder):
    (folder / "config.json").write_text('{"model_type": ')
    with pytest.raises(InputError, match=r"config\.json cannot be read"):
        open_source(str(folder))


@pytest.mark.parametrize("name", ["./gone", "/no/such/model", "a/b/c", "~/gone", "gone/", "my model", ""])
def test_a_missing_path_fails_without_the_network(hub, name):
    with pytest.raises(InputError, match="does not exist"):
        open_source(name)
    assert hub.fetched == []


def test_a_file_in_place_of_its_folder(folder):
    with pytest.raises(InputError, match="is a file; pass the model's folder"):
        open_source(str(folder / "model.safetensors"))


def test_weights_are_downloaded_only_when_needed(hub, folder):
    (folder / "pytorch_model.bin").write_bytes(b"the same weights, pickled")
    source = open_source("someone/tiny")
    fingerprint = source.fingerprint()
    assert "model.safetensors" not in hub.fetched
    assert source.weight_files()[0].read_bytes() == (folder / "model.safetensors").read_bytes()
    assert "pytorch_model.bin" not in hub.fetched
    assert source.fingerprint() == fingerprint


def test_a_cached_model_opens_when_the_hub_is_down(hub):
    open_source("someone/tiny")
    hub.up = False
    with pytest.raises(InputError, match="not in the cache"):
        open_source("someone/tiny").weight_files()
    hub.up = True
    files = open_source("someone/tiny").weight_files()
    hub.up = False
    assert open_source("someone/tiny").weight_files() == files


def test_a_wrong_name_is_told_from_a_hub_that_is_down(hub):
    with pytest.raises(InputError, match="check the spelling"):
        open_source("someone/tinny")
    hub.up = False
    with pytest.raises(InputError, match="cannot be reached"):
        open_source("someone/tiny")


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
    hub.up = True
    source = open_source(name)
    assert (source.family.name, source.head_kind, source.shape.heads) == ("ernie", None, (12,) * 4)
    assert source.tokenizer.encode("Good").tokens == ["[CLS]", "good", "[SEP]"]
    assert "ernie.pdparams" not in hub.fetched
    assert source.weight_files()[0].read_bytes() == b"weights"
