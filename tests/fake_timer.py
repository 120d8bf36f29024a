"""A timer for the search that measures nothing, so that a search is quick and the same on any machine."""

import numpy as np

from slimline.cascade.graph import cascade_graph
from slimline.runtime.session import EXIT_OUTPUT, OnnxRunner
from slimline.runtime.timing import Speed
from slimline.search.timer import Timer

FIXED, HEAD = 200, 32  # the time of the embeddings and of an attention head, where a neuron's is 1
TIMING_SECONDS = 4


class FakeTimer(Timer):
    """Each reading of the clock, and so each training step, takes a second. A model's time follows its size."""

    now = 0

    def elapsed(self):
        self.now += 1
        return self.now

    def spent_on(self, stage):
        return 0.0

    def speeds(self, candidates, baseline, rounds, tokens):
        self.now += TIMING_SECONDS
        times = {model.name: self.time_of(model) for model in (*candidates, baseline or self.selector.original)}
        return {name: Speed(time / 1e3, 1.5e6 / time, time / 500) for name, time in times.items()}

    def time_of(self, candidate):
        if route := candidate.route:
            stages = [next(c for c in self.store.candidates if c.path == path) for path in route.paths]
            paid = np.cumsum([self.time_of(stage) * (index in route.used) for index, stage in enumerate(stages)])
            return float(paid[self._exits(route)].mean())
        details = candidate.details
        layers = (HEAD * np.array(details["heads"]) + details["neurons"]) * details.get("tokens", 1)
        return FIXED + float(layers[: len(layers) - details.get("first_layers", 0)].sum()) * details["hidden_size"] / 32

    def _exits(self, route):
        session = OnnxRunner(cascade_graph(route, self.store.folder.path).SerializeToString(), 1).session
        dev = self.store.scorer
        return session.run([EXIT_OUTPUT], dev.signature.collate(dev.features).inputs)[0]
