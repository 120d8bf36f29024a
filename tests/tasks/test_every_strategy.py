"""Every kind of task, from a bare tiny checkpoint through every stage to a prediction."""

import json
import random
import shutil

import pytest
from jobs import ROOT
from runs import QUICK_GRID, SCRIPTS, compress, in_new_process, predict
from tiny import write_checkpoint

FILLERS = ["the", "film", "story", "was", "it", "is", "very", "and", "plot"]
LEARNING = {"learning_rate": 3e-3, "max_steps": 120, "per_device_train_batch_size": 16}
EVERYTHING = {"strategy": "dynabert ptq embeddings", **QUICK_GRID, **LEARNING}


def sentences(*cue_sets):
    """Yield words, and the cues that were hidden among them: one from each set."""
    chance = random.Random(0)
    for _ in range(300):
        cues = [chance.choice(choices) for choices in cue_sets]
        words = chance.choices(FILLERS, k=chance.randint(2, 6)) + [cue for cue in cues if cue]
        chance.shuffle(words)
        yield words, *cues


def json_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def run(task, tmp_path, train_file, family, widths=1, **options):
    model = write_checkpoint(tmp_path / "model", family, head=None)
    report = compress(task, tmp_path / "out", model_name_or_path=model, train_file=train_file, **EVERYTHING | options)
    assert len(report["candidates"]) == 2 + 5 * widths
    assert min(model["score"] for model in (report["original"], *report["candidates"])) > 90
    return report


@pytest.mark.slow
def test_pairs(tmp_path, capsys):
    rows = [
        {"sentence1": "the film", "sentence2": " ".join(words), "label": "yes" if cue == "good" else "no"}
        for words, cue in sentences(["good", "bad"])
    ]
    run("seq-cls", tmp_path, json_lines(tmp_path / "train.jsonl", rows), "ernie", widths=2, width_mult_list="3/4 2/3")
    predictions = predict(
        capsys, tmp_path / "out", "--text", "the film", "it was good", "--text", "the film", "it was bad"
    )
    assert [prediction["label"] for prediction in predictions] == ["yes", "no"]


@pytest.mark.slow
def test_multi_label(tmp_path, capsys):
    cues = sentences(["good", "bad"], ["music", None])
    rows = [{"text": " ".join(words), "labels": [cue for cue in found if cue]} for words, *found in cues]
    report = run("seq-cls", tmp_path, json_lines(tmp_path / "train.jsonl", rows), "electra")
    assert report["metric"] == "micro_f1"
    (answer,) = predict(capsys, tmp_path / "out", "--text", "the music was very good")
    assert sorted(answer["labels"]) == ["good", "music"]


def test_a_new_multi_label_head_starts_at_the_labels_rates(tmp_path, capsys):
    rows = [{"text": f"the film {n}", "labels": ["common", "rare"] if n % 20 == 0 else ["common"]} for n in range(400)]
    options = {"train_file": json_lines(tmp_path / "train.jsonl", rows), "multi_label_threshold": 0.001}
    options |= {"max_steps": 1, "do_train": True, "do_export": True, "export_model_dir": tmp_path / "exported"}
    compress("seq-cls", tmp_path / "out", model_name_or_path=write_checkpoint(tmp_path / "m", head=None), **options)
    (answer,) = predict(capsys, tmp_path / "exported", "--text", "the film")
    assert dict(zip(answer["labels"], answer["scores"], strict=True)) == pytest.approx(
        {"common": 1, "rare": 0.05}, abs=0.03
    )


@pytest.mark.slow
def test_regression(tmp_path, capsys):
    values = {"awful": -1.0, "dull": -0.3, "fine": 0.4, "great": 1.1}
    rows = [{"text": " ".join(words), "score": values[cue]} for words, cue in sentences(list(values))]
    report = run("seq-cls", tmp_path, json_lines(tmp_path / "train.jsonl", rows), "roberta", metric="pearson")
    assert report["best"]["scores"].keys() == {"spearman", "pearson"}
    low, high = predict(capsys, tmp_path / "out", "--text", "the film was awful", "--text", "the film was great")
    assert high["value"] - low["value"] > 1


@pytest.mark.slow
def test_tagging(tmp_path, capsys):
    tags = {"anna": "B-PER", "tom": "B-PER", "paris": "B-LOC", "london": "B-LOC"}
    rows = sentences(["anna", "tom"], ["paris", "london"])
    data = tmp_path / "train.txt"
    data.write_text("\n\n".join("\n".join(f"{word} {tags.get(word, 'O')}" for word in words) for words, *_ in rows))
    run("token-cls", tmp_path, data, "bert", max_seq_length=8)  # so that sentences are split
    (answer,) = predict(capsys, tmp_path / "out", "--text", "Anna and the film and the story was very London")
    assert [(e["type"], e["start"], e["end"]) for e in answer["entities"]] == [("PER", 0, 4), ("LOC", 41, 47)]


@pytest.mark.slow
def test_question_answering(tmp_path, capsys):
    rows = []
    for number, (words, city) in enumerate(sentences(["paris", "london"])):
        context = " ".join(words)
        answers = {"text": [city], "answer_start": [context.index(city)]}
        rows.append({"id": str(number), "question": "where", "context": context, "answers": answers})
    run("qa", tmp_path, json_lines(tmp_path / "train.jsonl", rows), "distilbert")
    (answer,) = predict(capsys, tmp_path / "out", "--text", "where", "the film was Paris and very")
    assert (answer["answer"], answer["start"], answer["end"]) == ("Paris", 13, 18)


@pytest.mark.slow
def test_a_task_folder_copied_under_a_new_name_runs_outside_the_checkout(tmp_path):
    task = shutil.copytree(SCRIPTS["intent"].parent, tmp_path / "my_assistant")
    rows = list(sentences(["music", "book"], ["paris", "london"]))
    files = {
        "seq.in": [" ".join(words) for words, *_ in rows],
        "seq.out": [" ".join("B-city" if word == city else "O" for word in words) for words, _, city in rows],
        "label": [intent for _, intent, _ in rows],
    }
    (tmp_path / "train").mkdir()
    for name, lines in files.items():
        (tmp_path / "train" / name).write_text("\n".join(lines) + "\n")
    script = (task / SCRIPTS["intent"].name).rename(task / "compress_assistant.py")
    model = write_checkpoint(tmp_path / "model", "xlm-roberta", head=None)
    result = in_new_process(
        script, cwd=tmp_path, model_name_or_path=model, train_file="train", output_dir="out", **EVERYTHING
    )
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["task"] == "my_assistant"
    assert report["best"]["score"] > 90

    words = ROOT / "tools/predict.py", "out", "--text", "the music was very london"
    assert "--task_folder" in in_new_process(*words, cwd=tmp_path).stderr
    answer = json.loads(in_new_process(*words, cwd=tmp_path, task_folder=task).stdout)
    assert (answer["intent"], [slot["text"] for slot in answer["slots"]]) == ("music", ["london"])


@pytest.mark.parametrize(
    ("task", "head", "labels", "line"),
    [
        ("token-cls", "TokenClassification", ("O", "B-PER", "I-PER"), "{}"),
        pytest.param("qa", "QuestionAnswering", (), "who\t{}", marks=pytest.mark.slow),
    ],
)
def test_unlabelled_text_is_enough_to_prune_and_quantise(tmp_path, task, head, labels, line):
    data = tmp_path / "text.txt"
    data.write_text("\n".join(line.format(" ".join(words)) for words, _ in sentences(["anna"])))
    model = write_checkpoint(tmp_path / "model", head=head, labels=labels)
    options = {"max_steps": 2, "max_metric_drop": 20, **QUICK_GRID}
    report = compress(task, tmp_path / "out", model_name_or_path=model, train_file=data, **options)
    assert (report["scored_against"], report["original"]["score"]) == ("agreement with the original", 100)
    assert report["best"]["score"] > 80
