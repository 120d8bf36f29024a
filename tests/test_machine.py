"""What the maths libraries are told about the CPU."""

import os
import subprocess
import sys

import pytest
from jobs import ROOT

from slimline import machine

AVX512 = "avx2 avx512f avx512cd avx512bw avx512dq avx512vl"
WIDEST = {"MKL_DEBUG_CPU_TYPE": "7", "OPENBLAS_CORETYPE": "SkylakeX"}
OWN = {"MKL_DEBUG_CPU_TYPE": "4", "OPENBLAS_CORETYPE": "Haswell"}


@pytest.mark.parametrize(
    ("vendor", "flags", "before", "after"),
    [
        ("AuthenticAMD", AVX512, {}, WIDEST),
        ("AuthenticAMD", AVX512, OWN, OWN),
        ("AuthenticAMD", "avx2 avx512f", {}, {"MKL_DEBUG_CPU_TYPE": "5"}),
        ("AuthenticAMD", "avx", {}, {}),
        ("GenuineIntel", AVX512, {}, {}),
    ],
)
def test_a_library_is_offered_only_instructions_that_the_cpu_has(monkeypatch, vendor, flags, before, after):
    monkeypatch.setattr(machine, "_processor", lambda: {"vendor_id": vendor, "flags": flags})
    monkeypatch.setattr(os, "environ", dict(before))
    machine.use_widest_kernels()
    assert os.environ == after


@pytest.mark.parametrize(
    "start",
    [
        "from slimline.cli import main; main(['seq-cls', *(f'--{k}={v}' for k, v in options.items())])",
        "import slimline; slimline.compress('seq-cls', **options)",
    ],
)
def test_that_is_settled_before_numpy_is_loaded(start, tmp_path):
    (tmp_path / "rows.tsv").write_text("text\tlabel\nfine\t1\n")
    options = {"model_name_or_path": "model", "train_file": f"{tmp_path}/rows.tsv", "output_dir": f"{tmp_path}/out"}
    program = f"""
import sys
from slimline import machine
machine._processor = lambda: sys.exit(4 if 'numpy' in sys.modules else 3)
options = {options!r}
{start}
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 3
