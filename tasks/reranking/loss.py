"""What a reranker's students learn from judgements. Only the loss imports Paddle."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compression_core.batches import Batch
from compression_core.outputs import MASKED, Tensor

LISTWISE_WEIGHT = 80.0  # beside the squared error of the teacher's logits, which then only holds their scale


def listwise_loss(logits: Sequence[Tensor], batch: Batch) -> Tensor:
    """Return the cross-entropy of each list's first candidate, which is the relevant one."""
    import paddle
    from paddle.nn import functional

    is_first = batch.targets["is_relevant"]
    others = np.cumsum(is_first) != np.arange(1, is_first.sum() + 1)[:, None]
    scores = logits[0].reshape([1, -1]) + paddle.to_tensor((others * MASKED).astype(np.float32))
    return LISTWISE_WEIGHT * functional.cross_entropy(scores, paddle.to_tensor(np.flatnonzero(is_first)))
