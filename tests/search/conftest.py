import pytest
from fake_timer import FakeTimer
from jobs import sentences, write_sentiment
from runs import compress
from tiny import write_checkpoint


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The options for a classifier of 3 layers and 384 neurons that gets all of its 200 dev rows right."""
    folder = tmp_path_factory.mktemp("trained")
    data = {"train_file": write_sentiment(folder / "train.tsv", 300), "dev_file": folder / "dev.tsv", "threads": 1}
    header, *rows = write_sentiment(data["dev_file"], 300, seed=1).read_text().splitlines()
    seen = data["train_file"].read_text().splitlines()
    data["dev_file"].write_text("\n".join([header, *[row for row in rows if row not in seen][:200]]))
    bare = write_checkpoint(folder / "bare", head=None, layers=3, neurons=128)
    learning = {"learning_rate": 3e-3, "max_steps": 60, "per_device_train_batch_size": 16}
    report = compress("seq-cls", folder / "model", model_name_or_path=bare, do_train=True, **data, **learning)
    assert report["original"]["score"] == 100
    return {"model_name_or_path": folder / "model", **data}


@pytest.fixture
def use_timer(monkeypatch):
    """Gives the search a `FakeTimer`, and returns a function that gives it another class."""

    def use(timer):
        monkeypatch.setattr("slimline.search.auto.Timer", timer)

    use(FakeTimer)
    # In a tiny model, all but the matmuls would otherwise take the whole time.
    for name in ("CALL_COST", "NORM_COST", "UNIT_COST"):
        monkeypatch.setattr(f"slimline.candidates.cost.{name}", 0.1)
    for name, value in {"LEAST_HIDDEN_SIZE": 16, "LEAST_STEPS": 8, "FULL_RATE_STEPS": 20, "SECOND_STUDENT": 8}.items():
        monkeypatch.setattr(f"slimline.search.constants.{name}", value)
    return use


@pytest.fixture(scope="session")
def noisy(trained, tmp_path_factory):
    """The same classifier with no labels, and with some dev rows that are too unlike its text for a small student."""
    dev = tmp_path_factory.mktemp("noisy") / "dev.txt"
    texts = [row.split("\t")[0] for row in trained["dev_file"].read_text().splitlines()[1:]]
    dev.write_text("\n".join([*texts, *sentences(100)]))
    return trained | {"dev_file": dev}
