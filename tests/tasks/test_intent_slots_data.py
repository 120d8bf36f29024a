import json

import numpy as np
import pytest
from slimline.tasks.intent_and_slots import compress_intent_slots
from slimline.tasks.intent_and_slots.data import read_split, row_from_text
from task_building import REAL_DATA, build, needs_real_data, write
from tiny import CLASSES, encode, write_checkpoint

from compression_core import InputError
from compression_core.data.words import words_of

SETTINGS = {"intent_labels": ["Book", "Play"], "slot_labels": ["O", "B-genre", "I-genre"]}
FILES = {"seq.in": "play  r&b! \nbook it\n", "seq.out": "O B-genre \nO O\n", "label": "Play\nBook\n"}


def folder(path, changes=(), encoding="utf-8"):
    for name, text in (FILES | dict(changes)).items():
        write(path / name, text, encoding)
    return path


def read(path, **options):
    rows = read_split(path, SETTINGS, **options).take()
    return [(words_of(row), row.get("tags"), row.get("intent")) for row in rows]


@pytest.mark.parametrize("name", ["", "seq.in", "label"])
def test_a_split_is_named_by_its_folder_or_a_file_in_it(tmp_path, name):
    saved = {"label": "play\r\nBOOK\r\n\r\n", "seq.out": "o b-Genre\r\nO O"}
    assert read(folder(tmp_path, saved, "utf-16") / name) == [
        (["play", "r&b!"], ["O", "B-genre"], "Play"),
        (["book", "it"], ["O", "O"], "Book"),
    ]


def test_labels_can_be_ignored(tmp_path):
    rows = read(folder(tmp_path, {"label": "Unknown"}), labels=False)
    assert rows == [(["play", "r&b!"], None, None), (["book", "it"], None, None)]


def test_plain_text_is_unlabelled(tmp_path):
    split = read_split(write(tmp_path / "a.txt", "play jazz, now\n\n放音乐\n"), SETTINGS)
    assert not split.labelled
    assert split.take() == [row_from_text([text], SETTINGS) for text in ("play jazz, now", "放音乐")]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": "Play\n"}, "label, row 2: missing or empty"),
        ({"seq.in": "play it\n\nbook it\n"}, "seq.in, row 2: missing or empty"),
        ({"seq.out": "O\nO O\n"}, "seq.out, row 1: 1 tags for the 2 words"),
        ({"seq.out": "O O\nO B-city\n"}, "seq.out, row 2: the model has no label for 'city'"),
        ({"label": "Play\nRate\n"}, "label, row 2: unknown label 'Rate'"),
    ],
)
def test_faults_name_their_file_and_row(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read(folder(tmp_path, changes))


@pytest.mark.parametrize("options", [{"dataset": "snips"}, {"label_column": "2"}, {"text_columns": ("1",)}])
def test_options_that_do_not_apply_are_rejected(tmp_path, options):
    with pytest.raises(InputError, match=f"--{next(iter(options))}"):
        build(compress_intent_slots, tmp_path, train_file=folder(tmp_path / "train"), **options)


def test_a_new_head_needs_labels(tmp_path):
    with pytest.raises(InputError, match="no trained intent and slot head"):
        build(compress_intent_slots, tmp_path, train_file=write(tmp_path / "a.txt", "play it\nbook it\n"))


@pytest.mark.slow
@pytest.mark.parametrize("family", CLASSES)
def test_the_head_fits_every_family_and_keeps_its_labels_when_saved(tmp_path, family):
    from compression_core.models.checkpoint import save_checkpoint
    from compression_core.models.loading import load_model
    from compression_core.models.source import open_source

    def load(checkpoint, data):
        source = open_source(checkpoint)
        options = compress_intent_slots.OPTIONS(output_dir="out", train_file=str(data))
        task = compress_intent_slots.build_task(options, source)
        assert json.loads(json.dumps(task.settings)).items() >= SETTINGS.items()
        model = load_model(source, task.head, seed=len(data.name))
        return model, model(encode(source, ["a good film", "it"]))

    model, logits = load(write_checkpoint(tmp_path / "bare", family, None), folder(tmp_path / "train"))
    assert [array.shape for array in logits] == [(2, 2), (2, 5, 3)]
    save_checkpoint(model, tmp_path)
    _, again = load(tmp_path, write(tmp_path / "unlabelled.txt", "play it\nbook it\n"))
    for before, after in zip(logits, again, strict=True):
        np.testing.assert_array_equal(before, after)


@pytest.mark.slow
@needs_real_data
def test_real_data(tmp_path):
    snips = REAL_DATA / "snips"
    task = build(compress_intent_slots, tmp_path, train_file=snips / "train", dev_file=snips / "dev")
    assert (len(task.splits.train), len(task.splits.dev)) == (13084, 700)
    assert list(task.label_counts(task.splits.dev).values()) == [100] * 7


@pytest.mark.parametrize("change", [{"label": "Play\nRate\n"}, {"seq.out": "O B-artist\nO O\n"}])
def test_the_test_file_adds_no_label(tmp_path, change):
    train, test = folder(tmp_path / "train"), folder(tmp_path / "test", change)
    with pytest.raises(InputError, match="add examples of it to the training file") as error:
        build(compress_intent_slots, tmp_path, train_file=train, dev_file=train, test_file=test)
    assert "--label_names_file" not in str(error.value)
