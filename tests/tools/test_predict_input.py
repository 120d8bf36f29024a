"""What `predict` says about its input, whatever the task."""

import pytest
from slimline.tools import predict


def test_undecodable_text_is_refused(tmp_path, capsys):
    assert predict.main([str(tmp_path), "--text", "fine", "--text", "who?", "caf\udce9"]) == 2
    assert "--text number 2 is not valid" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "noted"), [("a\n\n \nb\n", True), ("a\nb\n\n", False), ("a O\nb O\n\nc O\nd O\n", False)]
)
def test_blank_lines_between_examples_get_a_note(tmp_path, capsys, text, noted):
    (tmp_path / "a.txt").write_text(text)
    predict.note_blank_lines(tmp_path / "a.txt", 2)
    assert ("blank line(s)" in capsys.readouterr().err) == noted
