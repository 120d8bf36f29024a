import gzip
import json
import tracemalloc

import datasets
import pytest
from slimline.tasks.question_answering import compress_qa
from slimline.tasks.question_answering.data import read_split, row_from_text
from task_building import REAL_DATA, build, needs_real_data, write

from compression_core import InputError

CONTEXT = "Tom met Ada, and Ada sang."
ANSWER = {"text": "Ada", "answer_start": 17}
ROWS = [
    {"question": "Who sang?", "context": CONTEXT, "answers": ["Ada"], "start": 17, "end": 20},
    {"question": "Who ran?", "context": CONTEXT, "answers": [], "start": -1, "end": -1},
]
FLAT = [
    {"question": "Who sang?", "context": CONTEXT, "answers": {"text": ["Ada"], "answer_start": [17]}},
    {"question": "Who ran?", "context": CONTEXT, "answers": {"text": [], "answer_start": []}},
]
QUESTIONS = [
    {"id": "1", "question": "Who sang?", "answers": [ANSWER]},
    {"id": "2", "question": "Who ran?", "answers": [], "is_impossible": True, "plausible_answers": [ANSWER]},
]
PARAGRAPH = {"context": CONTEXT, "qas": QUESTIONS}
FILES = {
    "nested.json": json.dumps({"version": "2", "data": [{"title": "t", "paragraphs": [PARAGRAPH]}]}),
    "paragraphs.jsonl": json.dumps(PARAGRAPH),
    "flat.json": json.dumps({"data": FLAT}, indent=1),
    "flat.jsonl": "\n".join(map(json.dumps, FLAT)),
    "sheet.csv": f"Context;Question;Answer;Answer Start\r\n{CONTEXT};Who sang?;Ada;17,0\r\n{CONTEXT};Who ran?;;",
    "python.csv": "question,context,answers\n"
    + "".join(f'{row["question"]},"{CONTEXT}","{row["answers"]}"\n' for row in FLAT),
    "pandas.tsv": f"question\tcontext\tanswers\nWho sang?\t{CONTEXT}\t"
    "{'text': array(['Ada'], dtype=object), 'answer_start': array([17], dtype=int32)}\n"
    f"Who ran?\t{CONTEXT}\t"
    "{'text': array([], dtype=object), 'answer_start': array([], dtype=int32)}\n",
}
UNLABELLED = [{"question": row["question"], "context": CONTEXT} for row in ROWS]


def lines(path, *answers, context=CONTEXT, question="Who?"):
    records = ({"question": question, "context": context, "answers": answer} for answer in answers)
    return write(path, "\n".join(map(json.dumps, records)))


def reader(tmp_path, **options):
    return build(compress_qa, tmp_path, "QuestionAnswering", **options)


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_questions(tmp_path, name):
    path = write(tmp_path / name, FILES[name])
    assert read_split(path, {}).take() == ROWS
    assert read_split(path, {}, labels=False).take() == UNLABELLED


def test_a_hub_folder(tmp_path):
    for split in ("train", "validation"):
        datasets.Dataset.from_list(FLAT).to_parquet(tmp_path / "squad" / f"{split}-00000-of-00001.parquet")
    task = reader(tmp_path, dataset=tmp_path / "squad")
    assert task.splits.dev.take() == ROWS
    assert task.label_counts(task.splits.dev) == {"answerable": 1, "unanswerable": 1}
    assert task.chance(task.splits.dev)["f1"] == 50


@pytest.mark.parametrize(
    "text",
    [
        f"Who sang?\t{CONTEXT}\nWho ran?\t{CONTEXT}\n",
        f"{CONTEXT}\tWho sang?\n{CONTEXT}\tWho ran?\n",
        json.dumps([row | {"answers": []} for row in UNLABELLED]),
    ],
)
def test_unlabelled_questions(tmp_path, text):
    split = read_split(write(tmp_path / "questions.txt", text), {})
    assert (split.labelled, split.take()) == (False, UNLABELLED)


def test_columns_can_be_chosen(tmp_path):
    path = write(tmp_path / "a.tsv", f"Tom\t{CONTEXT}\tWho met?\nsang\t{CONTEXT}\tAda did what?\n")
    with pytest.raises(InputError, match="--text_columns"):
        read_split(path, {})
    rows = read_split(path, {}, text_columns=["3", "2"], label_column="1").take()
    assert [(row["question"], row["start"]) for row in rows] == [("Who met?", 0), ("Ada did what?", 21)]


@pytest.mark.parametrize(
    ("answer", "span"),
    [
        ({"text": "Ada", "answer_start": 15}, (17, 20)),
        ({"text": "Ada", "answer_start": -1}, (8, 11)),
        ({"text": " Ada ", "answer_start": 16}, (17, 20)),
        ("ada  SANG", (17, 25)),
        ([{"text": "Tom", "answer_start": 3}, ANSWER], (17, 20)),
    ],
)
def test_answers_are_found_in_their_context(tmp_path, answer, span):
    (row,) = read_split(lines(tmp_path / "a.jsonl", answer), {}).take()
    assert (row["start"], row["end"]) == span


@pytest.mark.parametrize("text", ["[12, 13]", "[12]", "[]", '["a", "b"]', "{'a': 1}"])
@pytest.mark.parametrize("shape", [lambda text: text, lambda text: [{"text": text}], lambda text: {"text": [text]}])
def test_an_answer_that_looks_like_a_list_stays_one_answer(tmp_path, text, shape):
    (row,) = read_split(lines(tmp_path / "a.jsonl", shape(text), context=f"See {text}."), {}).take()
    assert (row["answers"], row["start"], row["end"]) == ([text], 4, 4 + len(text))


def test_a_cell_of_csv_spells_a_list_unless_its_context_holds_it(tmp_path):
    text = 'question,context,answer\nWhich?,"See [12, 13].","[12, 13]"\nWhich?,12 or 13,"[12, 13]"\nWho?,int[],[]\n'
    rows = read_split(write(tmp_path / "a.csv", text), {}).take()
    assert [row["answers"] for row in rows] == [["[12, 13]"], ["12", "13"], []]


@pytest.mark.slow
@pytest.mark.parametrize(
    "document",
    [
        lambda paragraphs: {"data": [{"paragraphs": [paragraph]} for paragraph in paragraphs], "version": "1"},
        lambda paragraphs: {"version": "1", "data": [{"title": "all", "paragraphs": paragraphs}]},
        lambda paragraphs: [FLAT[0] | {"context": paragraph["context"]} for paragraph in paragraphs],
    ],
    ids=["articles", "one article", "array"],
)
def test_a_document_is_streamed(tmp_path, monkeypatch, document):
    monkeypatch.setattr("compression_core.data.store._BATCH", 50)

    def peak(count):
        paragraphs = [{"context": CONTEXT + " More." * 100, "qas": QUESTIONS[:1]}] * count
        path = write(tmp_path / "a.json", json.dumps(document(paragraphs)))
        tracemalloc.start()
        try:
            assert len(read_split(path, {}, labels=False)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)  # for the imports
    assert peak(1500) < 1.2 * peak(500)


def test_articles_of_different_shapes_lose_no_question(tmp_path):
    path = write(tmp_path / "a.json", json.dumps({"data": [{"paragraphs": [PARAGRAPH]}, PARAGRAPH]}))
    assert read_split(path, {}).take() == ROWS * 2


def test_a_split_of_several_files_in_several_layouts(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(FILES["nested.json"].encode()))
    write(tmp_path / "a.sheet.csv", FILES["sheet.csv"])
    assert reader(tmp_path, dev_file=tmp_path / "a.*").splits.dev.take() == ROWS * 2


def test_a_lost_answer_is_skipped_in_training_but_scored(tmp_path, capsys):
    answers = ANSWER, {"text": "Ada", "answer_start": 2}, {"text": "Bob", "answer_start": 0}
    train, dev = (lines(tmp_path / name, *answers) for name in ("train.jsonl", "dev.jsonl"))
    task = reader(tmp_path, train_file=train, dev_file=dev)
    assert [row["answers"] for row in task.splits.train.take()] == [["Ada"], ["Ada"]]
    assert task.evaluator.references(task.splits.dev.take())[2]["answers"] == ["Bob"]
    assert not task.settings["allow_no_answer"]
    assert "2 answers are not at their offsets, the first in row 2: 1 relocated, 1" in capsys.readouterr().err


def test_settings_are_detected_and_can_be_overridden(tmp_path):
    path = lines(tmp_path / "a.jsonl", "北京", [], context="大学在北京", question="IBM在哪里")
    found = reader(tmp_path, dev_file=path).settings
    assert (found["language"], found["allow_no_answer"], found["max_seq_length"]) == ("zh", True, 384)
    given = reader(tmp_path, dev_file=path, language="en", allow_no_answer=False).settings
    assert (given["language"], given["allow_no_answer"]) == ("en", False)


def test_a_threshold_that_would_do_nothing_is_rejected(tmp_path):
    with pytest.raises(InputError, match="--allow_no_answer"):
        reader(tmp_path, dev_file=lines(tmp_path / "a.jsonl", ANSWER), null_score_diff_threshold=1.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Who sang?\nWho ran?\n", "a question, a tab and the context"),
        ("question,context\nWho?,Ada\nWho?,\n", "row 3: 'context' has no text"),
        (json.dumps([FLAT[0], UNLABELLED[1]]), "row 2: 'answers' is missing"),
        (json.dumps(FLAT[0] | {"answers": [{"answer_start": 1}]}), 'row 1: an answer has no "text"'),
        (json.dumps({"qas": QUESTIONS, "contxt": CONTEXT}), "--text_columns"),
    ],
)
def test_faults_name_their_row_or_remedy(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_split(write(tmp_path / "a.txt", text), {})


def test_a_raw_question_needs_its_context():
    assert row_from_text(["Who sang?", CONTEXT], {}) == UNLABELLED[0]
    with pytest.raises(InputError, match="two texts"):
        row_from_text(["Who sang?"], {})


@pytest.mark.slow
@needs_real_data
@pytest.mark.parametrize(
    ("name", "counts", "language", "wrong"),
    [
        ("squad/dev-v1.1.json", {"answerable": 10570}, "en", ""),
        ("squad/train-sample.json", {"answerable": 3547}, "en", ""),
        ("squad_v2/dev-sample.json", {"answerable": 624, "unanswerable": 726}, "en", ""),
        ("cmrc2018/cmrc2018_dev.json", {"answerable": 3219}, "zh", "200"),
        ("cmrc2018/cmrc2018_trial.json", {"answerable": 1002}, "zh", "5"),
    ],
)
def test_real_data(tmp_path, capsys, name, counts, language, wrong):
    task = reader(tmp_path, dev_file=REAL_DATA / name)
    assert (task.label_counts(task.splits.dev), task.settings["language"]) == (counts, language)
    assert capsys.readouterr().err.partition(" answers are not")[0].rpartition(" ")[2] == wrong


def test_the_test_file_chooses_nothing(tmp_path, capsys):
    dev = lines(tmp_path / "dev.jsonl", [ANSWER], [ANSWER])
    test = lines(tmp_path / "test.jsonl", [ANSWER], [], question="是谁在唱歌")
    settings = build(compress_qa, tmp_path, "QuestionAnswering", dev_file=dev, test_file=test).settings
    assert (settings["allow_no_answer"], settings["language"]) == (False, "en")
    assert "1 questions have no answer" in capsys.readouterr().err


@pytest.mark.parametrize(("answered", "warns"), [(3, False), (99, True)])
def test_detecting_no_answer_is_announced(tmp_path, capsys, answered, warns):
    dev = lines(tmp_path / "dev.jsonl", [], *[[ANSWER]] * answered)
    assert build(compress_qa, tmp_path, "QuestionAnswering", dev_file=dev).settings["allow_no_answer"]
    out, err = capsys.readouterr()
    assert 'may say "no answer"' in out
    assert ("looks accidental" in err) == warns


def test_few_empty_windows_thins_the_training_questions_alone(tmp_path):
    row = {"question": "who", "context": "the film " * 40 + "great " + "the plot " * 40, "answer": "great"}
    files = {f"{name}_file": write(tmp_path / f"{name}.jsonl", json.dumps(row)) for name in ("train", "dev")}
    task = build(compress_qa, tmp_path, max_seq_length=24, doc_stride=10, max_empty_windows=3, **files)
    train, dev = (
        [window.targets["start_logits"] for window in task.evaluator.encode(split.take())]
        for split in (task.splits.train, task.splits.dev)
    )
    assert [*filter(None, train)] == [*filter(None, dev)] != []
    assert train.count(0) == 3 < dev.count(0)

    def windows_kept(seed):
        again = build(compress_qa, tmp_path, max_seq_length=24, doc_stride=9, max_empty_windows=3, seed=seed, **files)
        return [list(window.inputs["input_ids"]) for window in again.evaluator.encode(again.splits.train.take())]

    assert windows_kept(1) == windows_kept(1) != windows_kept(2)

    with pytest.raises(InputError, match="--max_empty_windows needs training questions with answers"):
        build(compress_qa, tmp_path, max_empty_windows=3, dev_file=files["dev_file"])
