import pytest

from compression_core.data.label_lists import LabelList, lists_beside, read_label_list
from compression_core.data.labels import LabelMatcher, list_for, new_labels
from compression_core.errors import InputError

PLACEHOLDERS = ("LABEL_0", "LABEL_1")


def ids(matcher, *texts):
    return [matcher.find(text) for text in texts]


def test_names_in_any_spelling_and_ids():
    matcher = LabelMatcher(("SPAM", "not_spam"))
    assert ids(matcher, "Not Spam", "spam", "ｓｐａｍ", "1", "0.0", "2", "-1") == [1, 0, 0, 1, 0, None, None]


def test_labels_that_differ_only_in_case_stay_apart():
    assert ids(LabelMatcher(("US", "us")), "us", "US", "Us") == [1, 0, None]


def test_numbers_are_names_where_the_models_labels_are_numbers():
    assert ids(LabelMatcher(("1", "2", "3")), "1", "3.0", "0") == [0, 2, None]


def test_a_list_in_another_order_is_matched_by_name():
    listed = LabelList.numbered("list", ("entailment", "neutral", "contradiction"))
    assert ids(LabelMatcher(("CONTRADICTION", "ENTAILMENT", "NEUTRAL"), listed), "0", "1", "2") == [1, 2, 0]


def test_class_ids_win_over_names_that_are_numbers():
    assert ids(LabelMatcher(("1", "2", "3"), LabelList.numbered("list", "123")), "0", "1", "2") == [0, 1, 2]


def test_a_list_with_no_name_in_common_gives_the_order_only_if_the_user_gave_it(capsys):
    names = {"0": "different", "1": "same"}
    with pytest.raises(InputError, match=r"cannot be matched.*--label_names_file"):
        LabelMatcher(("no", "yes"), LabelList("list", names)).check_list(["0", "1"], "dev.tsv")
    LabelMatcher(PLACEHOLDERS, LabelList("list", names)).check_list(["0", "1"], "dev.tsv")
    matcher = LabelMatcher(("no", "yes"), LabelList("list", names, given=True))
    matcher.check_list(["0", "1"], "dev.tsv")
    assert ids(matcher, "same", "0") == [1, 0]
    assert "matched in that order" in capsys.readouterr().err


@pytest.mark.parametrize("names", [("pos", "neg", "neu"), ("P", "neg", "ntrl"), ("positively", "neg", "neutral")])
def test_abbreviations_are_matched_by_name(names):
    matcher = LabelMatcher(("negative", "neutral", "positive"), LabelList.numbered("list", names))
    matcher.check_list(["0", "1"], "dev.tsv")
    assert ids(matcher, "0", "1", "2", names[0]) == [2, 0, 1, 2]


@pytest.mark.parametrize(
    ("names", "labels"), [(("p", "n"), "negative neutral positive"), (("no", "yes"), "normal odd")]
)
def test_doubtful_abbreviations_are_not(names, labels):
    assert LabelMatcher(labels.split(), LabelList.numbered("list", names)).only_order_links(["0", "1"])


def test_placeholders_need_a_list_for_names():
    with pytest.raises(InputError, match=r"row 2: .*'good' is a name.*labels.txt"):
        LabelMatcher(PLACEHOLDERS, takes_lists=True).id_of("good", "dev.tsv, row 2")
    assert LabelMatcher(PLACEHOLDERS, LabelList.numbered("list", ("good", "bad"))).find("Bad") == 1


def test_an_unknown_label_is_named_with_the_models():
    message = r"dev.tsv, row 41: unknown label 'postive' \(did you mean positive\?\).*negative, positive"
    with pytest.raises(InputError, match=message):
        LabelMatcher(("negative", "positive")).id_of("postive", "dev.tsv, row 41")


def test_new_labels_ignore_the_order_and_case_of_rows():
    counts = {"Spam": 2, "ham": 3, "spam": 5}
    assert new_labels(counts, None, "f") == new_labels(dict(reversed(counts.items())), None, "f")
    assert new_labels(counts, None, "f") == ("ham", "spam")
    assert new_labels({"10": 2, "2": 2, "2.0": 1, "n/a": 2}, None, "f") == ("2", "10")


def test_new_labels_warn_of_a_likely_typo_and_refuse_one_class(capsys):
    new_labels({"good": 5, "bad": 5, "godo": 1}, None, "f")
    assert "one example of godo" in capsys.readouterr().err
    with pytest.raises(InputError, match="single class"):
        new_labels({"good": 5, "GOOD": 1}, None, "f")


@pytest.mark.parametrize(
    ("name", "text", "names"),
    [
        ("labels.txt", "b\r\na\r\n", {"0": "b", "1": "a"}),
        ("labels.txt", "1\n2\n", {"1": "1", "2": "2"}),
        ("labels.txt", "-1\tb\n1\ta\n", {"-1": "b", "1": "a"}),
        ("labels.json", '["b", "a"]', {"0": "b", "1": "a"}),
        ("labels.json", '{"a": 1, "b": 0}', {"0": "b", "1": "a"}),
        ("config.json", '{"id2label": {"1": "a", "0": "b"}}', {"0": "b", "1": "a"}),
        ("labels.json", '{"label": "7", "label_desc": "b"}\n{"label": "9", "label_desc": "a"}', {"7": "b", "9": "a"}),
    ],
)
def test_forms_of_a_label_list(tmp_path, name, text, names):
    (tmp_path / name).write_text(text)
    assert list(read_label_list(tmp_path / name).names.items()) == list(names.items())


def test_a_list_about_something_else_settles_nothing(tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\na\n")  # one label an example, not a list
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    (tmp_path / "dev.tsv").write_text("text\n")
    lists = lists_beside(tmp_path / "dev.tsv")
    assert list_for({"a": 2, "b": 1}, lists) is None
    assert list_for({"Dog": 2, "cta": 1}, lists).labels == ("cat", "dog")
