import json

import datasets
import pytest
from slimline.tasks.token_classification import compress_token_cls
from slimline.tasks.token_classification.data import read_split, row_from_text
from task_building import REAL_DATA, build, needs_real_data, write

from compression_core import InputError
from compression_core.data.words import words_of

LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SETTINGS = {"id2label": dict(enumerate(LABELS)), "tag_scheme": "IOB2", "word_unit": "word"}
WORDS = [["Ada", "King", "said", '"', "hi"], ["#", "in", "Zürich", ","]]
TAGS = [["B-PER", "I-PER", "O", "O", "O"], ["O", "O", "B-LOC", "O"]]
PAIRS = list(zip(WORDS, TAGS, strict=True))


def columns(line="{word} {tag}", gap="\n\n", quote=lambda word: word):
    return gap.join(
        "\n".join(
            line.format(word=quote(word), tag=tag, place=place, sentence=sentence)
            for place, (word, tag) in enumerate(zip(*pair, strict=True), 1)
        )
        for sentence, pair in enumerate(PAIRS)
    )


def rows(line):
    return "".join(line(words, tags) + "\n" for words, tags in PAIRS)


def quoted(cell):
    return '"' + str(cell).replace('"', '""') + '"'


def read(path, **options):
    found = read_split(path, SETTINGS, **options).take()
    return [words_of(row) for row in found], [row.get("tags") for row in found]


def tagger(tmp_path, labels=LABELS, **options):
    return build(compress_token_cls, tmp_path, "TokenClassification", labels, **options)


FILES = {
    "plain.conll": columns(),
    "tabs.tsv": columns("{word}\t{tag}\t", gap="\n\t\n\n"),
    "conll2003.txt": "-DOCSTART- -X- -X- O\n\n" + columns("{word} NN B-NP {tag}"),
    "entities_first.txt": columns("{word} {tag} B-NP"),
    "tag_first.bio": columns("{tag}\t{word}"),
    "numbered.tsv": "# text = Ada King\n" + columns("{place}\t{word}\t{tag}", gap="\n\n#\tsource\t2020\n"),
    "header.tsv": "My corpus\n\nTag\tWord\n" + columns("{tag}\t{word}"),
    "windows.txt": "\ufeff" + columns().replace("\n", "\r\n"),
    "lower_case.txt": columns().replace("B-PER", "b-per").replace(" O", " o"),
    "sheet.csv": "word;tag\n" + columns("{word};{tag}", gap="\n;\n", quote=quoted),
    "notes.csv": "word,tag,note\n" + columns("{word},{tag},ok", gap="\n,,ok\n", quote=quoted),
    "sheet.tsv": columns("{word}\t{tag}", quote=lambda word: word if word.isalpha() or word == "#" else quoted(word)),
    "ids.csv": "Sentence #,Word,Tag\n" + columns("{sentence},{word},{tag}", gap="\n", quote=quoted),
    "paddle.tsv": "text_a\tlabel\n" + rows(lambda words, tags: "\002".join(words) + "\t" + "\002".join(tags)),
    "spaced.txt": rows(lambda words, tags: " ".join(words) + "\t" + " ".join(tags)),
    "lines.jsonl": rows(lambda words, tags: json.dumps({"id": 1, "Tokens": words, "NER_tags": tags})),
    "array.json": json.dumps([{"mots": words, "etiquettes": tags} for words, tags in PAIRS]),
    "pandas.csv": "tokens,tags\n" + rows(lambda words, tags: f"{quoted(words)},{quoted(tags)}"),
    "spaced.csv": "labels,text\n" + rows(lambda words, tags: f"{' '.join(tags)},{quoted(' '.join(words))}"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_sentences(tmp_path, name):
    path = write(tmp_path / name, FILES[name])
    assert read(path) == (WORDS, TAGS)
    assert read(path, labels=False) == (WORDS, [None, None])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_chinese_columns(tmp_path, encoding):
    path = write(tmp_path / "zh.txt", "在 O\n  O\n北 B-LOC\n京 I-LOC\n\n我 O\n\u3000 O\n", encoding)
    assert [row["text"] for row in read_split(path, SETTINGS).take()] == ["在 北京", "我\u3000"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Ada, in Paris.\n\nHi there\n", [["Ada", ",", "in", "Paris", "."], ["Hi", "there"]]),
        ("Ada sings\nTom runs\n", [["Ada", "sings"], ["Tom", "runs"]]),
        ("我在北京\n\n你好吗\n", [list("我在北京"), list("你好吗")]),
        ("Ada\nsings\n\nTom\n", [["Ada", "sings"], ["Tom"]]),
        ("北\002京\n好\n", [["北", "京"], ["好"]]),
    ],
)
def test_unlabelled_text(tmp_path, text, words):
    assert read(write(tmp_path / "text.txt", text)) == (words, [None, None])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", columns().replace("King I-PER", "King"), "row 2: 'King' has 1 columns"),
        ("a.txt", columns().replace("B-LOC", "B-LOCC"), r"row 9: .* 'LOCC' \(did you mean LOC"),
        ("a.txt", columns().replace("hi O", "hi 0"), "row 5: the tag '0' is not like the others"),
        ("a.txt", "a X 1\nb Y 1\n\nc X 1\n", "--label_column"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "row 1: 2 words but 1 tags"),
        ("a.jsonl", '{"tokens": ["a"], "tags": ["O"]}\n{"tokens": ["b"]}', "row 2: 1 words but 0 tags"),
        ("a.jsonl", '{"tokens": ["a"], "tags": [7]}', "row 1: the tag 7 is not among the 5"),
        ("a.jsonl", '{"text": "Ada", "label": [["Ada", "PER"]]}', "holds neither"),
        ("a.jsonl", '{"x": ["a"], "y": ["b"], "tags": ["O"]}', "--text_columns"),
    ],
)
def test_faults_name_their_row_or_remedy(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / name, text))


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"word": "a", "tag": "O"}\n' * 9, "every sentence is a single word"), ("a O\n" * 600, "of 600 words")],
)
def test_lost_sentence_breaks_draw_a_warning(tmp_path, capsys, text, message):
    read(write(tmp_path / "a.txt", text))
    assert message in capsys.readouterr().err


def test_columns_can_be_chosen(tmp_path):
    path = write(tmp_path / "a.txt", columns("lemma {word} {tag} B-LOC"))
    assert read(path, text_columns=["2"], label_column="3") == (WORDS, TAGS)
    with pytest.raises(InputError, match="a number from 1 to 4"):
        read(path, label_column="5")


def test_a_hub_folders_ids_are_matched_by_name(tmp_path):
    names = LABELS[::-1]
    ids = [[names.index(tag) for tag in tags] for tags in TAGS]
    table = datasets.Dataset.from_dict({"tokens": WORDS, "pos_tags": ids[::-1], "ner_tags": ids})
    table = table.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=names)))
    for split in ("train", "validation"):
        table.to_parquet(tmp_path / "conll" / "data" / f"{split}-00000-of-00001.parquet")
    task = tagger(tmp_path, dataset=tmp_path / "conll")
    assert task.label_counts(task.splits.dev) == {"O": 6, "B-PER": 1, "I-PER": 1, "B-LOC": 1}


def test_bare_ids_are_the_models_unless_a_list_names_them(tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", '{"tokens": ["Ada", "sings"], "tags": [1, 0]}')
    assert read(path)[1] == [["B-PER", "O"]]
    assert "taken for the model's ids" in capsys.readouterr().err
    task = tagger(tmp_path, dev_file=path, label_names_file=write(tmp_path / "names.txt", "O\nB-LOC\n"))
    assert task.label_counts(task.splits.dev) == {"O": 1, "B-LOC": 1}


def test_a_model_without_label_names_needs_a_list(tmp_path):
    path, unnamed = write(tmp_path / "a.txt", columns()), [f"LABEL_{index}" for index in range(5)]
    with pytest.raises(InputError, match="--label_names_file"):
        tagger(tmp_path, unnamed, dev_file=path)
    names = write(tmp_path / "names.txt", "\n".join(LABELS))
    assert tagger(tmp_path, unnamed, dev_file=path, label_names_file=names).head.labels == tuple(LABELS)


@pytest.mark.parametrize(("scheme", "counts"), [(None, {"B-PER": 2, "I-PER": 1}), ("IOB1", {"I-PER": 3})])
def test_data_is_converted_to_the_models_scheme(tmp_path, scheme, counts):
    path = write(tmp_path / "a.txt", "Ada B-PER\nKing E-PER\n\nTom S-PER\n")
    task = tagger(tmp_path, dev_file=path, tag_scheme=scheme)
    assert task.label_counts(task.splits.dev) == counts


def test_a_new_head_takes_its_labels_from_the_training_and_dev_files(tmp_path):
    train, dev = write(tmp_path / "a.txt", "张 B-PER\n说 O\n"), write(tmp_path / "b.txt", "京 B-LOC\n7 O\n")
    task = build(compress_token_cls, tmp_path, train_file=train, dev_file=dev)
    assert task.head.labels == ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")
    settings = json.loads(json.dumps(task.settings))
    assert settings["task"] == "token_classification"
    assert words_of(row_from_text(["在1997年"], settings)) == list("在1997年")  # as in its training data


def test_the_test_file_chooses_nothing(tmp_path):
    train = write(tmp_path / "a.txt", "张 B-PER\n说 O\n\n李 B-PER\n说 O\n")
    test = write(tmp_path / "b.txt", "Ada S-per\nsings O\n")
    task = build(compress_token_cls, tmp_path, train_file=train, test_file=test)
    assert (task.head.labels, task.settings["word_unit"]) == (("O", "B-PER", "I-PER"), "character")
    with pytest.raises(InputError, match=r"b.txt, row 1: .*'LOC'.*training file"):
        build(compress_token_cls, tmp_path, train_file=train, test_file=write(test, "Rome B-LOC\nfell O\n"))


def test_other_types_get_a_new_head_only_in_training(tmp_path):
    people = "Ada B-PER\nsings O\n\n" * 9
    path = write(tmp_path / "a.txt", people + "aspirin B-DRUG\nhelps O\n\n" * 5)
    with pytest.raises(InputError, match=r"'DRUG'.*--do_train"):
        tagger(tmp_path, train_file=path)
    head = tagger(tmp_path, train_file=path, do_train=True).head
    assert (head.fresh, head.labels) == (True, ("O", "B-DRUG", "I-DRUG", "B-PER", "I-PER"))
    assert not tagger(tmp_path, train_file=write(path, people), do_train=True).head.fresh
    with pytest.raises(InputError, match="'PRE'"):
        tagger(tmp_path, train_file=write(path, people + "Tom B-PRE\nruns O\n"), do_train=True)


def test_a_test_files_bare_ids_are_those_of_the_head_that_replaces_the_models(tmp_path):
    train = write(tmp_path / "a.txt", "aspirin B-DRUG\nhelps O\n\n" * 5)
    test = write(tmp_path / "b.jsonl", '{"tokens": ["aspirin", "helps"], "tags": [1, 0]}')
    assert tagger(tmp_path, train_file=train, test_file=test, do_train=True).splits.test.rows[0]["tags"][0] == "B-DRUG"


def test_a_scheme_that_the_model_cannot_tag_in_is_refused(tmp_path):
    with pytest.raises(InputError, match="no E- or S- labels"):
        tagger(tmp_path, dev_file=write(tmp_path / "a.txt", columns()), tag_scheme="BIOES")


def test_a_new_head_needs_tags(tmp_path):
    with pytest.raises(InputError, match="no trained tagging head"):
        build(compress_token_cls, tmp_path, train_file=write(tmp_path / "a.txt", "Ada sings\nTom runs away\n"))


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize(
    ("train", "dev", "sizes"),
    [
        ("conll2003/train.txt", "conll2003/valid.txt", (14041, 3250, 9)),
        ("wnut17/wnut17train.conll", "wnut17/emerging.dev.conll", (3394, 1009, 13)),
        ("msra_ner/train-sample.txt", "msra_ner/test-sample.txt", (3000, 1000, 7)),
    ],
)
def test_real_data(tmp_path, train, dev, sizes):
    task = build(compress_token_cls, tmp_path, train_file=REAL_DATA / train, dev_file=REAL_DATA / dev)
    assert (len(task.splits.train), len(task.splits.dev), len(task.head.labels)) == sizes
