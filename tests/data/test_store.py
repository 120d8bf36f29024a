import subprocess
import sys
from pathlib import Path

import pytest

from compression_core.data.store import column_values, store_rows
from compression_core.errors import InputError


def test_types_may_first_show_after_many_rows():
    rows = [{"tags": [], "spans": [[]], "answers": [], "value": 1}] * 2500
    rows += [{"tags": ["a"], "spans": [[1, 2], []], "answers": [{"text": "b"}], "value": 0.5}, *rows[:2000]]
    stored = store_rows(iter(rows))
    assert stored.to_list() == rows
    assert "slimline-" in Path("/proc/self/maps").read_text()


def test_column_values_follow_a_selection():
    rows = [{"number": number} for number in range(5)]
    assert list(column_values(store_rows(rows).select([3, 1]), "number")) == [3, 1]
    assert list(column_values(rows, "number")) == [0, 1, 2, 3, 4]


def test_no_rows():
    assert len(store_rows([])) == 0


def test_half_a_surrogate_pair_is_reported():
    with pytest.raises(InputError, match="surrogate"):
        store_rows([{"text": "cut \ud83d"}])


def test_without_datasets_rows_are_a_list(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert store_rows(iter([{"a": 1}])) == [{"a": 1}]


def test_scratch_is_removed_at_exit_and_imports_stay_light():
    code = (
        "import sys; from compression_core.data import containers, labels, splits, tables;"
        "assert not {'datasets', 'pyarrow', 'paddle'} & set(sys.modules); print(containers.scratch_folder())"
    )
    folder = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert "slimline-" in folder
    assert not Path(folder.strip()).exists()
