"""`--dataset`, on local folders and on a stand-in for the hub."""

import gzip
import hashlib
import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import datasets
import pytest
from split_reading import splits_for, texts, write

from compression_core.data import hub
from compression_core.data.splits import locate_files
from compression_core.data.tables import read_table
from compression_core.errors import InputError
from compression_core.options import Options

CONVERTED = "c" * 40


def parquet(*texts):
    datasets.Dataset.from_dict({"text": texts, "label": [0] * len(texts)}).to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def fill(folder, names):
    """Write a file of each name, whose one row is that name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = parquet(name) if name.endswith(".parquet") else f"text,label\n{name},1\n".encode()
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder


def test_a_folder_of_subsets_is_read_and_left_alone(tmp_path, capfd):
    folder = tmp_path / "my sets"
    for name, count in {"a/train": 4, "a/validation": 2, "b/train": 6}.items():
        write(folder / f"{name}.csv", count)
    before = sorted(folder.rglob("*"))
    splits = splits_for(dataset=f"{folder} a")
    assert (len(splits.train), texts(splits.dev)) == (4, ["validation 0", "validation 1"])
    assert sorted(folder.rglob("*")) == before
    assert capfd.readouterr().err == ""
    for dataset in (str(folder), f"{folder} c"):
        with pytest.raises(InputError, match="has the subsets a, b"):
            splits_for(dataset=dataset)


def test_a_folders_text_files_are_read_as_any_others(tmp_path):
    (tmp_path / "train.tsv").write_text('"an open quote\t1\nplain words\t0\na closing one"\t1\n')
    (tmp_path / "my.dev.conll").write_text("Ada B-PER\n")
    (tmp_path / "labels.txt").write_text("a\nb\n")
    files = locate_files(Options(output_dir="out", dataset=str(tmp_path)))
    assert files.paths == [tmp_path / "train.tsv", tmp_path / "my.dev.conll"]
    assert len(list(read_table(files.train))) == 3
    write(tmp_path / "train-2.csv", 2)
    with pytest.raises(InputError, match=r"train-2.csv, train.tsv may be subsets or copies.*--train_file"):
        splits_for(dataset=str(tmp_path))


def test_a_card_gives_the_files_and_their_class_names(tmp_path):
    write(tmp_path / "one.csv", 4)
    configs = [{"config_name": name, "data_files": [{"split": "dev", "path": "one.*"}]} for name in "ab"]
    label = {"name": "label", "dtype": {"class_label": {"names": {"0": "good", "1": "bad"}}}}
    info = [{"config_name": "a", "features": [label]}]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\ndataset_info: {json.dumps(info)}\n---\n")
    files = locate_files(Options(output_dir="out", dataset=f"{tmp_path} a"))
    assert read_table(files.dev_files[0]).class_names == {"label": ("good", "bad")}
    with pytest.raises(InputError, match="has the subsets a, b"):
        splits_for(dataset=str(tmp_path))


def test_a_folder_from_save_to_disk(tmp_path):
    part = datasets.Dataset.from_dict({"text": ["a", "b"]})
    datasets.DatasetDict(train=part, validation=part.select([1])).save_to_disk(tmp_path / "saved")
    assert texts(splits_for(dataset=str(tmp_path / "saved")).dev) == ["b"]


@pytest.mark.parametrize("name", ["eval", "validation"])
@pytest.mark.parametrize("indexed", [True, False])
def test_saved_splits_with_or_without_their_index(tmp_path, name, indexed):
    part = datasets.Dataset.from_dict({"text": ["a", "b"]})
    datasets.DatasetDict({"train": part, name: part.select([1])}).save_to_disk(tmp_path)
    if not indexed:
        (tmp_path / "dataset_dict.json").unlink()
    assert texts(splits_for(dataset=tmp_path).dev) == ["b"]


def test_one_saved_dataset_is_the_training_split(tmp_path):
    rows = datasets.Dataset.from_dict({"text": list("abcdefghij"), "label": list("yn" * 5)})
    rows.class_encode_column("label").save_to_disk(tmp_path, num_shards=2)
    splits = splits_for(dataset=tmp_path)
    assert (len(splits.dev), sorted(texts(splits.train) + texts(splits.dev))) == (1, list("abcdefghij"))
    files = locate_files(Options(output_dir="out", dataset=str(tmp_path)))
    assert read_table(files.train).class_names == {"label": ("n", "y")}


@pytest.mark.parametrize(
    ("train", "dev", "test"),
    [
        (["train.csv"], ["eval.csv"], []),
        (["train.csv"], ["eval.csv"], ["test.csv"]),
        (["train.csv"], ["dev.csv"], ["eval.csv"]),
        (["train.parquet"], ["eval.parquet"], ["test.parquet"]),
        (["data/train-00000-of-00002-ab.parquet", "data/train-00001-of-00002-cd.parquet"],
         ["data/eval-00000-of-00001-ef.parquet"], []),
        (["train-2.csv.gz", "train.csv"], ["dev_1.csv", "dev_2.csv"], []),
        (["train/may.csv", "train/october.csv"], ["eval/june.csv"], []),
    ],
)  # fmt: skip
def test_the_files_of_each_split(tmp_path, train, dev, test):
    splits = splits_for(dataset=fill(tmp_path, train + dev + test))
    assert (texts(splits.train), texts(splits.dev), texts(splits.test) if splits.test else []) == (train, dev, test)


@pytest.mark.parametrize(
    "name", ["data/{}/dev.csv", "{}/validation/0000.parquet", "{}_dev.csv", "dev-{}.parquet", "dev/{}/rows.csv"]
)
def test_subsets_are_not_merged(tmp_path, name):
    fill(tmp_path, map(name.format, ["en", "fr"]))
    with pytest.raises(InputError, match=r"en.*fr.*name one after it"):
        splits_for(dataset=tmp_path)
    assert texts(splits_for(dataset=f"{tmp_path} fr").dev) == [name.format("fr")]


def test_mismatched_rows_are_not_dev_rows(tmp_path):
    fill(tmp_path, ["dev_matched.csv", "dev_mismatched.csv"])
    assert texts(splits_for(dataset=tmp_path).dev) == ["dev_matched.csv"]


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    """A server of our own in the hub's place, with one data set. The test sets its files, status and delay."""
    state = {"status": 200, "delay": 0, "files": {}, "converted": {}, "fetched": []}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(self.path.split("?")[0])
            revision = CONVERTED if "refs/convert" in path or CONVERTED in path else "a" * 40
            files = state["converted" if revision == CONVERTED else "files"]
            if path.startswith("/api/"):
                info = {"id": "owner/set", "sha": revision, "siblings": [{"rfilename": name} for name in files]}
                body = json.dumps(info).encode()
            else:
                state["fetched"].append(name := path.removeprefix(f"/datasets/owner/set/resolve/{revision}/"))
                body = files[name]
            self.send_response(state["status"])
            headers = {"X-Repo-Commit": revision, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            time.sleep(state["delay"])
            if not state["delay"]:
                self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE"):
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", str(tmp_path / name))
        yield state
        server.shutdown()


@pytest.mark.parametrize(("status", "cause"), [(403, "refused"), (429, "busy")])
def test_a_hub_that_refuses(fake_hub, status, cause):
    fake_hub["status"] = status
    with pytest.raises(InputError, match=rf"{cause}.*HTTP {status}.*--train_file"):
        splits_for(dataset="glue sst2")


def test_a_hub_that_never_answers(fake_hub, monkeypatch):
    fake_hub["delay"] = 1
    monkeypatch.setattr(hub, "HUB_SECONDS", 0.2)
    with pytest.raises(InputError, match=r"cannot be reached.*--train_file"):
        splits_for(dataset="squad")


def test_the_hubs_text_files_go_through_our_readers_online_and_offline(fake_hub, monkeypatch):
    rows = b'"an open quote\t1\nplain words\t0\na closing one"\t1\n'  # no header, and bare quotes
    fake_hub["files"] = {"en/dev.tsv": rows, "fr/dev.tsv": b"non\t0\n", "labels.txt": b"bad\ngood\n"}
    with pytest.raises(InputError, match="has the subsets en, fr"):
        splits_for(dataset="set")
    dev = splits_for(dataset="set en").dev
    assert [row["1"] for row in dev.rows] == ['"an open quote', "plain words", 'a closing one"']
    assert (dev.source, {*fake_hub["fetched"]}) == ("owner/set/en/dev.tsv", {"en/dev.tsv"})
    listed = locate_files(Options(output_dir="out", dataset="set en")).dev_files[0].with_name("labels.txt")
    assert (str(listed), listed.read_text()) == ("owner/set/labels.txt", "bad\ngood\n")

    fake_hub["status"] = 500
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert splits_for(dataset="set en").dev == dev
    with pytest.raises(InputError, match="cannot be loaded"):
        splits_for(dataset="set fr")


def test_the_hubs_card_gives_the_subsets_and_the_class_names(fake_hub):
    configs = [{"config_name": name, "data_files": [{"split": "eval", "path": f"{name}-*"}]} for name in "ab"]
    label = {"name": "label", "dtype": {"class_label": {"names": {"0": "good", "1": "bad"}}}}
    info = [{"config_name": "a", "features": [label]}]
    card = f"---\nconfigs: {json.dumps(configs)}\ndataset_info: {json.dumps(info)}\n---\n".encode()
    fake_hub["files"] = {"README.md": card} | {f"{name}.parquet": parquet(name) for name in ("a-x", "a-y", "b-x")}
    assert texts(splits_for(dataset="set a").dev) == ["a-x", "a-y"]
    files = locate_files(Options(output_dir="out", dataset="set a"))
    assert read_table(files.dev_files[0]).class_names == {"label": ("good", "bad")}


def test_a_set_with_a_loading_script_is_read_from_the_hubs_conversion(fake_hub):
    fake_hub["files"] = {"set.py": b""}
    fake_hub["converted"] = {f"{name}/validation/0000.parquet": parquet(name) for name in ("cola", "sst2")}
    assert texts(splits_for(dataset="set sst2").dev) == ["sst2"]
    with pytest.raises(InputError, match="has the subsets cola, sst2"):
        splits_for(dataset="set")


def test_a_saved_set_on_the_hub_is_read_as_a_local_one(fake_hub, tmp_path):
    part = datasets.Dataset.from_dict({"text": ["a", "b"]})
    datasets.DatasetDict(train=part, validation=part.select([1]), extra=part).save_to_disk(folder := tmp_path / "saved")
    fake_hub["files"] = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    assert texts(splits_for(dataset="set").dev) == ["b"]
    assert not [name for name in fake_hub["fetched"] if name.startswith("extra/data")]


def test_shards_that_an_earlier_save_left_are_not_read(tmp_path):
    datasets.Dataset.from_dict({"text": list("abcd")}).save_to_disk(tmp_path, num_shards=2)
    datasets.Dataset.from_dict({"text": list("xy")}).save_to_disk(tmp_path)
    splits = splits_for(dataset=tmp_path)
    assert sorted(texts(splits.train) + texts(splits.dev)) == ["x", "y"]
