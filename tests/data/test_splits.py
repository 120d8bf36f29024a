import gzip
import json

import pytest
from split_reading import splits_for, texts, write

from compression_core.data.splits import locate_files, read_splits
from compression_core.errors import InputError
from compression_core.options import Options
from compression_core.task import Split
from slimline.arguments import make_options, parse_options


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


def test_several_files_each_have_their_own_header_and_format(tmp_path):
    (tmp_path / "b c.tsv").write_text("label\ttext\n1\tsecond\n")
    (tmp_path / "d.jsonl.gz").write_bytes(gzip.compress(b'{"text": "third", "label": "0"}'))
    names = [write(tmp_path / "a.csv", 1), tmp_path / "b c.tsv", tmp_path / "d.jsonl.gz", tmp_path / "a.csv"]
    dev = splits_for(dev_file=names).dev
    assert [(row["text"], row["label"]) for row in dev.rows] == [("a 0", "0"), ("second", "1"), ("third", "0")]
    assert dev.source == f"{names[0]} and 2 more files"


def test_a_pattern_takes_the_files_of_data_in_order(tmp_path):
    for name in ("part-1.csv", "part-0.csv", "README.md", "labels.txt", "~$part-0.csv"):
        write(tmp_path / name, 1)
    (tmp_path / "part-2.csv").touch()
    assert texts(splits_for(dev_file=tmp_path / "*").dev) == ["part-0 0", "part-1 0"]
    assert texts(splits_for(dev_file=write(tmp_path / "part-[01].csv", 1)).dev) == ["part-[01] 0"]
    with pytest.raises(InputError, match=r"--dev_file .*\*.tsv: no such file"):
        splits_for(dev_file=tmp_path / "*.tsv")


def test_a_fault_names_its_own_file_and_row(tmp_path):
    (tmp_path / "b.csv").write_text("text,label\nfine,1\nwell, fine,1\n")
    with pytest.raises(InputError, match=r"b.csv, row 3"):
        splits_for(train_file=[write(tmp_path / "a.csv", 9), tmp_path / "b.csv"])


def test_labelled_and_unlabelled_files_are_not_mixed(tmp_path):
    options = make_options(Options, {"output_dir": "out", "dev_file": [write(tmp_path / n, 1) for n in "ab"]})
    with pytest.raises(InputError, match="b has labels, but a has none"):
        read_splits(options, locate_files(options), lambda path: Split(path.name, [{}], path.name == "b"))


def test_several_names_come_from_flags_and_from_json(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"dev_file": ["c d.csv", "e*"], "test_file": ["f g.csv"]}))
    options = parse_options(Options, [str(tmp_path / "a.json"), "--train_file", "a", "b", "--output_dir", "out"])
    assert (options.train_file, options.dev_file, options.test_file) == (("a", "b"), ("c d.csv", "e*"), "f g.csv")
