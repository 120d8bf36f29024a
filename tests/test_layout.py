"""Who may import whom, and what the installed package is."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
import zipfile
from dataclasses import fields

import pytest
from jobs import ROOT, write_sentiment
from peers import assert_pipeline_agrees
from runs import SCRIPTS
from tiny import write_checkpoint


def test_no_task_imports_another():
    """import-linter holds the rest, but cannot see into task folders, which are not packages."""
    files = list((ROOT / "tasks").rglob("*.py"))
    assert files
    for path in files:
        assert not re.search(r"^\s*(from|import) (\.\.|tasks\b|tools\b|slimline\b)", path.read_text(), re.M), path


@pytest.mark.parametrize(
    "script", sorted([*ROOT.glob("tasks/*/compress_*.py"), *ROOT.glob("tools/[a-z]*.py")]), ids=str
)
@pytest.mark.parametrize(("option", "status"), [("--help", 0), ("--no_such_option", 2)])
def test_help_and_wrong_options_answer_before_anything_heavy_is_imported(script, option, status, tmp_path):
    command = [sys.executable, "-X", "importtime", script, option]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == status
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in loaded
    assert not loaded & {"paddle", "numpy", "onnxruntime", "datasets", "tokenizers"}


def test_the_requirements_files_agree_with_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())

    def pins(lines):
        return {line.lower().replace("_", "-") for line in lines if "==" in line}

    locked = pins((ROOT / "requirements.txt").read_text().splitlines())
    assert pins(project["project"]["dependencies"]) <= locked
    assert pins((ROOT / "requirements-serve.txt").read_text().splitlines()) <= locked


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the source as it is now."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("compression_core", "slimline", "tasks", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    if shutil.which("git"):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "test"]):
            subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)
    return folder


def pip(command, *words):
    subprocess.run([sys.executable, "-m", "pip", command, "-q", "--no-deps", *words], check=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_command_compresses_outside_the_checkout(repository, tmp_path, route):
    if route == "wheel":
        pip("wheel", repository, "--wheel-dir", tmp_path)
        (package,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(package).namelist()
        assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"slimline", "compression_core"}
        sources = [p for f in ("compression_core", "slimline", "tasks", "tools") for p in (ROOT / f).rglob("*.py")]
        assert sum(name.endswith(".py") for name in names) == len(sources)
    elif shutil.which("git"):
        package = f"git+{repository.as_uri()}"
    else:
        pytest.skip("git is not installed")
    pip("install", package, "--target", tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}

    def python(*words):
        result = subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    where = python("-c", "import compression_core as a, slimline.tools as b; print(a.__file__, b.__file__)")
    assert where.count(str(tmp_path / "site")) == 2
    model, data = write_checkpoint(tmp_path / "model"), write_sentiment(tmp_path / "data.tsv", 40)
    slimline = tmp_path / "site" / "bin" / "slimline"
    options = "--strategy", "embeddings", "--output_dir", "out"
    python(slimline, "seq-cls", "--model_name_or_path", model, "--train_file", data, *options)
    assert "ORTModelForSequenceClassification" in (tmp_path / "out/best/README.md").read_text()
    answer = json.loads(python(slimline, "predict", "out/best", "--text", "a good film"))
    assert_pipeline_agrees("SequenceClassification", tmp_path / "out/best", [["a good film"]], [answer])


@pytest.mark.parametrize("task", SCRIPTS)
def test_every_option_is_documented(task):
    script = SCRIPTS[task]
    text = (ROOT / "docs/options.md").read_text() + (script.parent / "README.md").read_text()
    text += (ROOT / "docs/data.md").read_text() + (ROOT / "docs/cascades.md").read_text()
    text += (ROOT / "docs/retrieval.md").read_text()
    names = [declared.name for declared in fields(runpy.run_path(script)["OPTIONS"])]
    assert [name for name in names if not re.search(rf"`(--)?{name}\b", text)] == []


def test_links_between_the_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tasks/**/README.md")):
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)


@pytest.mark.slow
def test_the_trainers_example_in_the_docs_runs(tmp_path):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[-1]
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "output/trainer/best/model.onnx").exists()
