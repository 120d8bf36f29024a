"""Moving a small pretrained encoder onto another model's tokenizer and head, to be trained as its student.

It then reads the same token ids, so it can take the other's place, or be a stage of a cascade with it.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse
from tokenizers import Tokenizer

from compression_core.errors import InputError
from compression_core.models.backbone import Embeddings, find_backbone
from compression_core.models.building import with_sizes
from compression_core.models.model import Model, load_weights, views_of

_SIZES = "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act", "layer_norm_eps"
CASE_SCALE = 0.3  # of the vector for a token's letter case, beside a typical row of the embedding matrix


def student_of(original: Model, pretrained: Model, seed: int = 0) -> Model:
    """Return the `pretrained` model's embeddings and encoder, with the original's tokenizer and kind of head.

    That head is new, unless the pretrained model has a trained one and is of the same family.
    Each of the original's tokens takes the mean of the pretrained model's pieces for it, plus a vector for its case.
    """
    if original.source.folder is None:
        raise InputError("a student needs an original that was loaded from a folder or a hub")
    theirs = find_backbone(pretrained.network)
    sizes = {name: pretrained.source.config[name] for name in _SIZES} | {"embedding_size": theirs.embeddings.width}
    sizes["position_biased_input"] = theirs.embeddings.position_embeddings is not None
    student = with_sizes(original, pretrained.config, sizes, seed)
    ours = find_backbone(student.network)
    for name in "encoder", "embeddings_project":
        if layer := getattr(theirs, name):
            load_weights(getattr(ours, name), views_of(layer))
    if pretrained.source.head_kind and pretrained.source.family is original.source.family:
        trained = {name: array for name, array in views_of(pretrained.network).items() if ".embeddings." not in name}
        load_weights(student.network, views_of(student.network) | trained)
    load_weights(ours.embeddings.layer_norm, views_of(theirs.embeddings.layer_norm))
    _move_positions_and_types(theirs.embeddings, ours.embeddings)

    tokenizer, matrix = original.source.tokenizer, theirs.embeddings.word_embeddings.weight.numpy()
    pieces, cases = token_pieces(tokenizer, pretrained.source.tokenizer)
    counts = np.array([*map(len, pieces)])
    shares, ends = np.repeat(1 / np.maximum(counts, 1), counts), np.r_[0, np.cumsum(counts)]
    means = sparse.csr_matrix(
        (shares, np.concatenate(pieces).astype(int), ends), (len(pieces), len(matrix)), np.float32
    )
    case_vectors = np.random.default_rng(seed).normal(0, CASE_SCALE * matrix.std(), (2, matrix.shape[1]))
    words = np.zeros(ours.embeddings.word_embeddings.weight.shape, np.float32)
    words[: len(pieces)] = means @ matrix + cases @ case_vectors
    ours.embeddings.word_embeddings.weight.set_value(words)
    return student


def token_pieces(tokenizer: Tokenizer, other: Tokenizer) -> tuple[list[list[int]], np.ndarray]:
    """Return the `other` tokenizer's ids for each token, and whether those lose a first capital or later ones."""
    anchor = tokenizer.encode("a", add_special_tokens=False).ids
    start = len(tokenizer.decode(anchor, skip_special_tokens=False))
    after_anchor = [[*anchor, id_] for id_ in range(max(tokenizer.get_vocab().values()) + 1)]
    decoded = tokenizer.decode_batch(after_anchor, skip_special_tokens=False)
    texts = [text[start:] for text in decoded]  # with a space if the token starts a word
    if own := getattr(tokenizer.model, "continuing_subword_prefix", None):  # which only a decoder would remove
        texts = [text.removeprefix(f" {own}") for text in texts]
    pieces = [encoding.ids for encoding in other.encode_batch_fast(texts, add_special_tokens=False)]
    prefix = getattr(other.model, "continuing_subword_prefix", None) or ""
    normalize = other.normalizer.normalize_str if other.normalizer else str
    for id_, text in enumerate(texts):
        if text[:1].isalnum() and (inside := other.token_to_id(prefix + normalize(text))) is not None:
            pieces[id_] = [inside]
    for end in 0, -1:  # such as [CLS] and [SEP]
        pieces[tokenizer.encode("a").ids[end]] = [other.encode("a").ids[end]]
    words = [text.strip() if normalize("A") == normalize("a") else "" for text in texts]
    cases = np.array([[word[:1].isupper(), word[1:] != word[1:].lower()] for word in words])
    cases[[*tokenizer.get_added_tokens_decoder()]] = False
    return pieces, cases


def _move_positions_and_types(theirs: Embeddings, ours: Embeddings) -> None:
    """What every token gets is added to the positions. Past the last that was trained, those start again."""
    if theirs.position_embeddings is None or ours.position_embeddings is None:
        return
    positions = theirs.position_embeddings.weight.numpy()[theirs.first_position :]
    if theirs.task_type_embeddings is not None:
        positions += theirs.task_type_embeddings.weight.numpy()[theirs.config.task_id]
    if theirs.token_type_embeddings is not None:
        types = theirs.token_type_embeddings.weight.numpy()
        positions += types[0]
        if ours.token_type_embeddings is not None:
            wanted = np.arange(len(ours.token_type_embeddings.weight))
            ours.token_type_embeddings.weight.set_value(types.take(wanted, axis=0, mode="clip") - types[0])
    wanted = np.arange(len(ours.position_embeddings.weight)) - ours.first_position
    ours.position_embeddings.weight.set_value(positions.take(wanted, axis=0, mode="wrap"))
