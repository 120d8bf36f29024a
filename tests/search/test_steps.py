"""The order of the search's steps, on a simulated model whose cuts and distillation follow a formula."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from compression_core.search import clock

from slimline.candidates.candidate import Candidate
from slimline.runtime.timing import Speed
from slimline.search.auto import Search, _Survey
from slimline.search.cascading import CascadeSearch
from slimline.search.expected_drop import Observation
from slimline.search.sensitivity import Cut, Study
from slimline.search.trials import Trial

ENTRY, REFIT = 70, 45  # seconds


class Simulated(Search):
    """A cut that is g times as fast loses `frailty` × (g − 1)² points, and a spell multiplies that by `mended`."""

    luck = 0.0  # the points that any cut loses on dev besides

    def __init__(self, monkeypatch, budget, frailty, mended):
        self.now, self.frailty, self.mended = 0.0, frailty, mended
        monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: self.now))
        options = SimpleNamespace(max_metric_drop=1, target_speedup=None, budget_seconds=budget, max_logit_error=1)
        task = SimpleNamespace(splits=SimpleNamespace(test=None, dev=[0]))
        original, stopwatch = SimpleNamespace(score=90), SimpleNamespace(started=0, seconds={"export": 0, "scoring": 0})
        data, source = SimpleNamespace(options=options, task=task), SimpleNamespace(tokenizer=None)
        stages = SimpleNamespace(original=original, data=data, stopwatch=stopwatch)
        monkeypatch.setattr("slimline.search.auto.AugmentedText", lambda *_: None)
        super().__init__(stages, SimpleNamespace(original=original, floor=89), SimpleNamespace(source=source))
        self.clock.rates |= {"entry": ENTRY, "distil": 0.003}
        self.trials.base, self.root = Speed(10, 100), self._add("quantised", 1, 0.01)
        study = Study.__new__(Study)
        study.cuts = [Cut({}, 0, {}, gain, 0.01 * (gain - 1) ** 2, 0) for gain in np.geomspace(1, 4, 200)]
        self.survey = _Survey(study, self.root, [])

    def _add(self, made_by, speedup, drop):
        self.now += ENTRY
        name = str(len(self.trials.all))
        seen = drop + self.luck * (speedup > 1)
        candidate = Candidate(name, Path(name), int(1e6 / speedup), SimpleNamespace(score=90 - seen))
        ratio, observation = Speed(1 / speedup, speedup), Observation(drop / 50, seen, 0.1)
        self.trials.all.append(Trial(candidate, observation, made_by, ratio, pruned=speedup > 1))
        return self.trials.all[-1]

    def _study(self, trial):
        return self.survey if self.clock.spare >= REFIT else None

    def _refit_seconds(self, survey):
        return REFIT

    def _make(self, survey, cut):
        self.now += REFIT
        survey.tried.append((cut, trial := self._add("cut", cut.gain, self.frailty * (cut.gain - 1) ** 2)))
        self.harm_factor = trial.divergence / cut.harm

    def distil(self, trial, seconds):
        self.now += seconds
        return self._add("distilled", trial.speedup, self.mended * trial.observation.drop)

    def _note(self):
        pass


def searched(monkeypatch, budget, frailty, mended):
    search = Simulated(monkeypatch, budget, frailty, mended)
    search.go_on()
    assert search.now <= budget
    return search.trials


@pytest.mark.parametrize("frailty", [1, 2.9, 3.2, 6])
@pytest.mark.parametrize("mended", [1.1, 1, 0.9])
def test_more_time_never_gives_a_slower_model_even_where_distillation_fails(monkeypatch, frailty, mended):
    speeds = [searched(monkeypatch, budget, frailty, mended).best().speedup for budget in (450, 600, 900, 1800)]
    assert speeds == sorted(speeds)
    assert speeds[-1] > 0.9 * (1 + frailty**-0.5)  # the fastest plain cut within the floor


def test_a_cut_that_just_misses_is_distilled_once_a_gentler_one_is_in_hand(monkeypatch):
    trials = searched(monkeypatch, 1800, frailty=2.9, mended=0.6)
    _, missed, gentler, *later = trials.all
    assert (trials.meets(missed), gentler.made_by, trials.meets(gentler)) == (False, "cut", True)
    assert any(trial.made_by == "distilled" and trial.speedup == missed.speedup for trial in later)
    assert trials.best().speedup >= missed.speedup


def test_a_cut_that_a_later_one_discredits_is_replaced_before_any_distillation(monkeypatch):
    class Discredited(Simulated):
        luck = property(lambda self: 0.6 * (len(self.trials.all) == 2))  # the second cut's

        def distil(self, trial, seconds):
            in_hand.append(self.trials.best().speedup)
            return super().distil(trial, seconds)

    in_hand, search = [], Discredited(monkeypatch, 1800, frailty=2.45, mended=1)
    search.go_on()
    assert not search.trials.meets(search.trials.all[1])
    assert min(in_hand) > 1.4


def unlucky(monkeypatch, budget):
    search = Simulated(monkeypatch, budget, frailty=0.2, mended=1)
    search.luck = 0.5
    search._cut_roughly()
    return search


def test_a_bold_cut_corrects_an_unlucky_gentle_one_if_there_is_time(monkeypatch):
    hurried, patient = unlucky(monkeypatch, 600), unlucky(monkeypatch, 1800)
    assert (len(hurried.survey.tried), len(patient.survey.tried)) == (1, 2)
    assert 2 * hurried.trials.limit < patient.trials.limit < 1 / 50  # which is where the floor really is


def test_time_that_no_last_stage_needs_goes_to_a_bolder_cut(monkeypatch):
    search = unlucky(monkeypatch, 600)
    gentle = search.trials.best()
    offer = SimpleNamespace(speedup=2)
    search._points, search._offers, search._ranked = (lambda _: []), (lambda *_: []), (lambda *_: [offer])
    assert CascadeSearch._cut_a_last_stage(search, None, None)
    assert search.trials.best().speedup > 1.1 * gentle.speedup
    search.now = 600 - ENTRY
    assert not CascadeSearch._cut_a_last_stage(search, None, None)


def test_no_bold_cut_follows_a_miss(monkeypatch):
    search = Simulated(monkeypatch, 1800, frailty=3.2, mended=1)
    search._cut_roughly()
    assert [search.trials.meets(trial) for _, trial in search.survey.tried] == [False, True]


@pytest.mark.parametrize("frailty", [0.2, 0.3, 0.5])
def test_two_cuts_find_the_floor_for_a_cascade_without_creeping(monkeypatch, frailty):
    search = Simulated(monkeypatch, 1800, frailty, mended=1)
    search.luck = 0.2
    search._cut_roughly()
    gentle, bold = (trial for _, trial in search.survey.tried)
    assert search.trials.meets(gentle)
    assert bold.divergence > 0.5 * search.trials.limit
