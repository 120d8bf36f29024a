"""Reading a corpus, its queries and their judgements."""

import gzip
import json
import tracemalloc

import pytest
from retrieval_building import write_beir, write_lines

from compression_core.errors import InputError
from compression_core.retrieval.bm25 import top_passages
from compression_core.retrieval.collection import read_collection
from compression_core.retrieval.files import read_judgements, read_passages
from compression_core.retrieval.options import RetrievalOptions


def read(**options):
    named = {name: value if isinstance(value, int | tuple) else str(value) for name, value in options.items()}
    return read_collection(RetrievalOptions(output_dir="unused", max_seq_length=64, **named), "right")


def sizes(collection):
    return {split: len(queries) for split, queries in collection.queries.items()}


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ({"train": 30, "dev": 20, "test": 10}, {"train": 30, "dev": 20, "test": 10}),
        ({"train": 600, "test": 10}, {"train": 300, "dev": 300, "test": 10}),
        ({"test": 150}, {"train": 0, "dev": 150}),
    ],
)
def test_each_split_has_its_own_queries_and_dev_is_held_out_if_need_be(tmp_path, splits, expected):
    collection = read(dataset=write_beir(tmp_path, 2000, **splits))
    assert sizes(collection) == pytest.approx(expected, abs=1)
    texts = [{query.text for query in queries} for queries in collection.queries.values()]
    assert sum(map(len, texts)) == len(set().union(*texts))
    assert all(
        set(q.text.split()) <= set(collection.passages[q.relevant[0]].split()) for q in collection.queries["dev"]
    )


@pytest.mark.parametrize(
    "copy", ["What is a bank?", "what is A BANK? ", "What  is a\u00a0bank ?", "What is a bank\uff1f"]
)
def test_a_dev_query_is_not_trained_on_under_another_id_case_or_spacing(tmp_path, copy):
    write_lines(tmp_path / "corpus.jsonl", [{"_id": id_, "text": f"Passage {id_}."} for id_ in "ab"])
    texts = {"dev": "What is a bank?", "copy": copy, "other": "What is a fund?"}
    write_lines(tmp_path / "queries.jsonl", [{"_id": id_, "text": text} for id_, text in texts.items()])
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/dev.tsv").write_text("query-id\tcorpus-id\tscore\ndev\ta\t1\n")
    (tmp_path / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\ncopy\ta\t1\nother\tb\t1\n")
    assert [query.id for query in read(dataset=tmp_path).queries["train"]] == ["other"]


def test_without_queries_they_are_made_from_the_corpus_and_it_says_so(tmp_path, capsys):
    collection = read(corpus_file=write_beir(tmp_path) / "corpus.jsonl", max_eval_samples=40)
    assert "There are no queries" in capsys.readouterr().out
    assert len(collection.queries["dev"]) == 40
    for query in collection.queries["dev"]:
        assert query.judgements is None
        assert any(f" {query.text} " in f" {text} " for text in collection.passages.values())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"_id": 7, "title": "Bread", "text": "is baked"}\n{"_id": 8.0, "title": null, "text": "Tea"}'),
        ("a.csv", "\ufeffID;Title;Text\r\n7;Bread;is baked\r\n8;;Tea\r\n"),
        ("a.tsv", "7\tBread is baked\n8\tTea\n"),
        ("a.json", '[{"docid": "7", "contents": "Bread is baked"}, {"docid": "8", "contents": "Tea"}]'),
    ],
)
def test_passages_read_alike_in_any_table(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    assert list(read_passages([tmp_path / name])) == [("7", "Bread is baked"), ("8", "Tea")]


@pytest.mark.parametrize(
    "content",
    [
        "query-id\tcorpus-id\tscore\n1\t7\t2\n1\t8\t0\n",
        "1\t7\t2\n1\t8\t0\n",
        "1 0 7 2\n1 0 8 0\n",
        "1\tQ0\t7\t2\n1\tQ0\t8\t0\n",
        "score,doc_id,qid\n2.0,7,1\n0.0,8,1\n",
    ],
)
def test_judgements_read_alike_as_beir_and_trec_have_them(tmp_path, content):
    (tmp_path / "qrels.tsv").write_text(content)
    assert read_judgements([tmp_path / "qrels.tsv"]) == {"1": {"7": 2, "8": 0}}


def test_a_large_corpus_is_sampled_in_bounded_memory_and_keeps_the_relevant(tmp_path):
    corpus = write_beir(tmp_path) / "corpus.jsonl"
    filler = "".join(json.dumps({"_id": n, "text": f"{n} " + "word " * 200}) + "\n" for n in range(12_000))
    (tmp_path / "corpus.jsonl.gz").write_bytes(gzip.compress((filler + corpus.read_text()).encode(), 1))
    corpus.unlink()
    del filler
    tracemalloc.start()
    collection = read(dataset=tmp_path, max_corpus_size=200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    relevant = {id_ for queries in collection.queries.values() for query in queries for id_ in query.relevant}
    assert relevant <= collection.passages.keys() and len(collection.passages) == len(relevant) + 200
    assert 70 < sum(id_.isdecimal() and int(id_) > 6000 for id_ in collection.passages) < 130
    assert peak < 6e6  # half of the file


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("qrels/dev.tsv", "query-id\tcorpus-id\tscore\nq90\td1\thigh\n", r"dev\.tsv, row 2: the relevance is 'high'"),
        ("qrels/dev.tsv", "query-id\tcorpus-id\tscore\nx\td1\t1\n", "none of the queries"),
        ("corpus.jsonl", '{"text": "a b"}\n{"text": "c"}\n', "none of the relevant passages.*_id column"),
        ("corpus.jsonl", '{"_id": "d1", "text": "a"}\n{"_id": "d1", "text": "b"}\n', "two different texts have the id"),
        ("corpus.jsonl", '{"_id": "d1", "a": "x", "b": "y"}\n{"_id": "d2", "a": "x", "b": "y"}\n', "--text_columns"),
        ("corpus.csv", "text\na\n", "has both corpus.csv and corpus.jsonl"),
    ],
)
def test_bad_data_is_named(tmp_path, file, content, message):
    (write_beir(tmp_path) / file).write_text(content)
    with pytest.raises(InputError, match=message):
        read(dataset=tmp_path)


def test_queries_without_judgements_are_all_scored_if_they_are_few(tmp_path):
    queries = write_lines(tmp_path / "mine.jsonl", [{"question": f"who is {number}"} for number in range(30)])
    assert sizes(read(corpus_file=write_beir(tmp_path) / "corpus.jsonl", queries_file=queries)) == {
        "train": 0,
        "dev": 30,
    }


def test_bm25_prefers_rare_words_in_any_script():
    passages = {"a": "The cat sat.", "b": "The dog sat, the end.", "c": "北京是首都", "d": "", "e": "the the"}
    assert top_passages(passages, ["the DOG?", "首都在哪", "!"], 1) == [["b"], ["c"], ["d"]]
