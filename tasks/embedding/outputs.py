"""The output kind of an embedder, and what its students learn from judgements. Only the losses import Paddle."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compression_core.batches import Batch
from compression_core.outputs import OutputKind, Rows, Tensor
from compression_core.task import CORPUS

VECTOR_WEIGHT = 8.0  # a whole vector says as much as the hidden states do, so its error weighs about as much
CONTRASTIVE_WEIGHT = 10.0  # a third of it gained about half as much
SCORE_SPREAD = 2.5  # of a query's logits over the corpus; models differ tenfold in that of their similarities


class Embedding(OutputKind):
    """A vector [batch, width], which is to stay where the original put it. For unit vectors, errors are in cosine."""

    name = "embedding"
    error_tolerance = 2.5  # most of an error is orthogonal to any one passage, and moves no score

    def loss(self, logits: Tensor, targets: np.ndarray, mask: np.ndarray) -> Tensor:
        import paddle

        return ((logits - paddle.to_tensor(targets)) ** 2).sum()

    def distillation_loss(self, student: Tensor, teacher: Tensor, mask: np.ndarray, temperature: float) -> Tensor:
        error = student - teacher
        return VECTOR_WEIGHT * (error * error).sum() / ((teacher * teacher).sum() + 1e-12)

    def divergence(self, found: Rows, expected: Rows) -> float:
        return float(((np.vstack(found) - np.vstack(expected)) ** 2).sum() / self.saliency_unit(expected))

    def saliency_unit(self, rows: Rows) -> float:
        return len(rows) * max(float(np.vstack(rows).var(axis=0).sum()), 1e-12)

    def has_label(self, targets: np.ndarray) -> np.ndarray:
        return np.ones(len(targets), bool)

    def pseudo_labels(self, logits: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return logits + np.random.default_rng(int(mask.sum())).choice(np.array([-1, 1], np.float32), logits.shape)


def contrastive_loss(logits: Sequence[Tensor], batch: Batch) -> Tensor:
    """Return the cross-entropy of each query's relevant passage, among the original's vectors of those it may see."""
    import paddle
    from paddle.nn import functional

    first = int(batch.targets["first_passage"][0])
    queries, passages = functional.normalize(logits[0]), paddle.to_tensor(batch.targets[CORPUS][first:])
    scores = paddle.matmul(queries, functional.normalize(passages), transpose_y=True)
    scale = SCORE_SPREAD / (float(scores.detach().numpy().std(axis=1).mean()) + 1e-6)
    relevant = paddle.to_tensor(batch.targets["passage"] - first)
    return CONTRASTIVE_WEIGHT * functional.cross_entropy(scale * scores, relevant)
