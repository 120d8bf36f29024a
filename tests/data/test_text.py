import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compression_core.data.text import read_lines, read_text
from compression_core.errors import InputError

WESTERN = ["Un café, s’il vous plaît", "ação e coração", "Größe: 5 €"]
CHINESE = ["这部电影很好看，推荐 iPhone", "太差了\t0", "ok"]


def saved(folder, content):
    path = folder / "data.txt"
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_encodings_and_line_ends(tmp_path, encoding, end):
    path = saved(tmp_path, end.join(WESTERN + CHINESE).encode(encoding))
    assert list(read_lines(path)) == WESTERN + CHINESE
    assert read_text(path) == "\n".join(WESTERN + CHINESE)


def test_characters_and_line_ends_are_whole_throughout_a_long_file(tmp_path):
    lines = [f"{'好' * (number % 7)}{number}" for number in range(150_000)]
    assert list(read_lines(saved(tmp_path, "\r\n".join(lines).encode()))) == lines


def test_a_late_fault_names_its_row_and_the_remedy(tmp_path):
    path = saved(tmp_path, b"plain ASCII\r\n" * 200_000 + "un café noir".encode("cp1252"))
    with pytest.raises(InputError, match=r"data.txt, row 200001: not valid UTF-8 after 'un caf'.*iconv"):
        list(read_lines(path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \n\n", "is empty"),
        (bytes(range(256)) * 4, "binary"),
        ("no mark\n".encode("utf-16-le"), "UTF-16 with a byte-order mark"),
        ("too wide\n".encode("utf-32"), "in UTF-8"),
        ("one\ntwo".encode("utf-16")[:-1], "row 2: not valid UTF-16"),
        ("\n".join(CHINESE).encode("gbk"), "row 1: not valid UTF-8"),
        ("first\nОчень хороший фильм\n".encode("cp1251"), "row 2: not valid UTF-8"),
        ("これはとてもいい映画です\n".encode("shift_jis"), "row 1: not valid UTF-8"),
        ("很好看的电影\n好\n".encode() + "看".encode()[:2], "row 3: not valid UTF-8"),
    ],
)
def test_files_that_cannot_be_read(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        list(read_lines(saved(tmp_path, content)))


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_text(tmp_path / "absent.txt")
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)


def test_a_line_past_the_limit(tmp_path):
    with pytest.raises(InputError, match="row 2: longer than 5"):
        list(read_lines(saved(tmp_path, b"12345\n123456\n"), limit=5))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.text("ab é中😀\t\x0b\x0c\x1c\x85\u2028"), max_size=5), st.sampled_from(["utf-8", "utf-16"]))
def test_only_real_line_ends_split(tmp_path_factory, lines, encoding):
    lines = ["first", *lines]
    path = saved(tmp_path_factory.mktemp("text"), "".join(f"{line}\n" for line in lines).encode(encoding))
    assert list(read_lines(path)) == lines


def test_a_whole_text_keeps_its_last_line_end_and_names_the_row_of_a_fault(tmp_path):
    assert read_text(saved(tmp_path, b"one\r\ntwo\r\n")) == "one\ntwo\n"
    with pytest.raises(InputError, match="row 2: not valid UTF-8 after 'caf'"):
        read_text(saved(tmp_path, "one\ncafé noir".encode("cp1252")))
