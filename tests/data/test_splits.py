import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from compression_core.data import hub
from compression_core.data.splits import locate_files, read_splits
from compression_core.data.tables import read_table
from compression_core.errors import InputError
from compression_core.options import Options
from compression_core.task import Split


def splits_for(**values):
    options = Options(output_dir="out", **{name: str(v) if isinstance(v, Path) else v for name, v in values.items()})
    return read_splits(
        options, locate_files(options), lambda path: Split(str(path), [row for _, row in read_table(path)])
    )


def texts(split):
    return [row["text"] for row in split.rows]


def write(path, count):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("text,label\n" + "".join(f"{path.stem} {n},{n % 2}\n" for n in range(count)))
    return path


def test_a_held_out_dev_split_is_seeded_and_disjoint(tmp_path):
    train = write(tmp_path / "train.csv", 100)
    splits = splits_for(train_file=train)
    assert (len(splits.train), len(splits.dev)) == (90, 10)
    assert len({*texts(splits.train), *texts(splits.dev)}) == 100
    assert texts(splits_for(train_file=train, max_train_samples=5).dev) == texts(splits.dev)
    assert texts(splits_for(train_file=train, seed=1).dev) != texts(splits.dev)


def test_samples_are_not_the_first_rows(tmp_path):
    files = {f"{role}_file": write(tmp_path / f"{role}.csv", 100) for role in ("train", "dev", "test")}
    splits = splits_for(**files, max_train_samples=20, max_eval_samples=5)
    assert [len(split) for split in (splits.train, splits.dev, splits.test)] == [20, 5, 5]
    assert texts(splits.dev) != [f"dev {number}" for number in range(5)]


def test_a_dev_file_alone(tmp_path):
    splits = splits_for(dev_file=write(tmp_path / "dev.csv", 3))
    assert (len(splits.train), len(splits.dev), splits.test) == (0, 3, None)


def test_bad_choices_of_data(tmp_path):
    one, none = write(tmp_path / "one.csv", 1), write(tmp_path / "none.csv", 0)
    for values, message in [
        ({}, "no data"),
        ({"dataset": str(tmp_path), "train_file": one}, "give one of them"),
        ({"train_file": none, "dev_file": tmp_path / "absent.csv"}, "--dev_file .*no such file"),
        ({"train_file": none}, "no examples"),
        ({"train_file": one}, "too few to split"),
        ({"dataset": str(one)}, "give it as --train_file"),
        ({"dataset": str(tmp_path / "absent")}, "no such folder"),
    ]:
        with pytest.raises(InputError, match=message):
            splits_for(**values)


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
    with pytest.raises(InputError, match=r"several files.*train-2.csv, train.tsv.*--train_file"):
        splits_for(dataset=str(tmp_path))


def test_a_card_gives_the_files_and_their_class_names(tmp_path):
    write(tmp_path / "one.csv", 4)
    configs = [{"config_name": name, "data_files": [{"split": "dev", "path": "one.*"}]} for name in "ab"]
    label = {"name": "label", "dtype": {"class_label": {"names": {"0": "good", "1": "bad"}}}}
    info = [{"config_name": "a", "features": [label]}]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\ndataset_info: {json.dumps(info)}\n---\n")
    files = locate_files(Options(output_dir="out", dataset=f"{tmp_path} a"))
    assert read_table(files.dev).class_names == {"label": ("good", "bad")}
    with pytest.raises(InputError, match="has the subsets a, b"):
        splits_for(dataset=str(tmp_path))


def test_a_folder_from_save_to_disk(tmp_path):
    import datasets

    part = datasets.Dataset.from_dict({"text": ["a", "b"]})
    datasets.DatasetDict(train=part, validation=part.select([1])).save_to_disk(tmp_path / "saved")
    assert texts(splits_for(dataset=str(tmp_path / "saved")).dev) == ["b"]


@pytest.fixture
def fake_hub(monkeypatch):
    """A server of our own in the hub's place. The test sets its status, body and delay."""
    reply = {"status": 200, "body": {}, "delay": 0}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(reply["delay"])
            if not reply["delay"]:
                self.send_response(reply["status"])
                self.end_headers()
                self.wfile.write(json.dumps(reply["body"]).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield reply
        server.shutdown()


def test_a_hub_that_refuses(fake_hub):
    fake_hub["status"] = 403
    with pytest.raises(InputError, match=r"HTTP 403.*--train_file"):
        splits_for(dataset="glue sst2")


def test_a_hub_that_never_answers(fake_hub, monkeypatch):
    fake_hub["delay"] = 1
    monkeypatch.setattr(hub, "HUB_SECONDS", 0.2)
    with pytest.raises(InputError, match=r"cannot be reached.*--train_file"):
        splits_for(dataset="squad")


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("README.md", {"name": "sst2"}),
        ("glue.py", {"data_dir": "sst2", "revision": "refs/convert/parquet"}),
    ],
)
def test_a_short_name_is_loaded_under_its_full_one(fake_hub, monkeypatch, file, expected):
    import datasets

    fake_hub["body"] = {"id": "owner/glue", "siblings": [{"rfilename": file}]}
    calls = []
    loaded = {"validation": datasets.Dataset.from_dict({"text": ["a"]})}
    monkeypatch.setattr(datasets.load, "load_dataset", lambda **arguments: calls.append(arguments) or loaded)
    assert texts(splits_for(dataset="glue sst2").dev) == ["a"]
    assert calls == [{"path": "owner/glue", **expected}]
