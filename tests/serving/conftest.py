import pytest
from jobs import sentences
from runs import compress
from tiny import undecided, write_checkpoint


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text("\n".join(sentences(150)))
    return path


@pytest.fixture(scope="session")
def cascade(tmp_path_factory, text):
    """The folder of a portable INT8 cascade of two random classifiers."""
    folder = tmp_path_factory.mktemp("cascade")
    stages = [write_checkpoint(folder / str(layers), layers=layers, seed=layers) for layers in (1, 2)]
    options = {"cascade_model_name_or_path": ";".join(map(str, stages)), "strategy": "ptq", "portable": True}
    options |= {"max_metric_drop": 100, "max_class_drop": 1, "max_logit_error": 9, "confidence_threshold": 0.7}
    report = compress("cascade", folder / "out", train_file=text, dev_file=text, threads=1, **options)
    assert all(report["cascade"]["eval_exit_distribution"])
    return folder / "out"


@pytest.fixture(scope="session")
def pruned(tmp_path_factory, text):
    """The folder of a run that pruned a random classifier, and was judged by agreement."""
    folder = tmp_path_factory.mktemp("pruned")
    model = undecided(write_checkpoint(folder / "model"), sentences(150))
    (model / "README.md").write_text("---\nlicense: mit\n---\n")
    options = {"strategy": "prune", "keep_flops": 0.3, "max_metric_drop": 60, "max_class_drop": 1, "threads": 1}
    compress("seq-cls", folder / "out", model_name_or_path=model, train_file=text, **options)
    return folder / "out"
