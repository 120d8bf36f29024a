"""Which trial goes to `best/`."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from slimline.candidates.candidate import Candidate
from slimline.evaluation.drop import Drop
from slimline.search.trials import Trial, Trials


def best_of(**models):
    """Each model is (speed-up, bytes, divergence), and is well within the floor."""
    original, trials = SimpleNamespace(score=90), Trials.__new__(Trials)
    trials.options, trials.selector = SimpleNamespace(target_speedup=None), SimpleNamespace(floor=89)
    trials.all = [
        Trial(Candidate(name, Path(name), size, original, drop=Drop(divergence=divergence)), name, 1 / speedup)
        for name, (speedup, size, divergence) in models.items()
    ]
    return trials.best().candidate.name


@pytest.mark.parametrize(("divergence", "expected"), [(0.016, "pruned"), (0.014, "distilled")])
@pytest.mark.parametrize("more_bytes", [-100, 100])
def test_a_few_bytes_do_not_choose_between_a_pruned_model_and_its_distilled_twin(more_bytes, divergence, expected):
    assert best_of(pruned=(3, 50_000_000, 0.015), distilled=(2.95, 50_000_000 + more_bytes, divergence)) == expected


def test_a_model_that_is_really_faster_or_smaller_wins_though_it_diverges_more():
    assert best_of(close=(3, 50_000_000, 0.01), faster=(3.3, 50_000_000, 0.02)) == "faster"
    assert best_of(close=(3, 50_000_000, 0.01), smaller=(3, 49_000_000, 0.02)) == "smaller"
