"""The pretrained encoder that a search distils into: the user's, or one that suits the original's language."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from compression_core.downloads import downloading
from compression_core.errors import InputError
from compression_core.models.source import Source, open_source
from compression_core.options import Options
from compression_core.task import Feature, Task
from compression_core.terminal import say

NONE = "none"
SHORT_LIST = {
    "sentence-transformers/all-MiniLM-L6-v2": 10.6e6,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": 21.2e6,
}
"""With the weights in each one's layers. The first that suits is taken."""
COVERAGE = 0.85  # of the text's tokens, that a student's vocabulary must have whole


def open_named_student(options: Options, original: Source) -> Source | None:
    """Return `--student`, if the run is to use one. Its weights are downloaded, so that it cannot fail later."""
    if options.student in (None, NONE) or not (options.compresses and "auto" in options.stages):
        return None
    if original.folder is None:
        raise InputError("--student needs an original from a folder or a hub, not a trainer's; leave it out")
    with downloading():
        source = open_source(str(options.student), dry_run=options.dry_run)
        if not options.dry_run:
            source.weight_files()
    config = source.encoder_config
    if config.gates or config.first_layers or config.forks:
        raise InputError(f"--student {source.name} is pruned for a task of its own; name a pretrained encoder")
    return source


def short_list(task: Task, weights: float) -> dict[str, float]:
    """Return the task's own students and then ours, of those with at most half as many `weights` as the original."""
    return {name: own for name, own in {**task.students, **SHORT_LIST}.items() if 2 * own <= weights}


def pick_student(original: Source, text: Sequence[Feature], names: Iterable[str]) -> Source | None:
    """Return the first of the `names` that can be had, and has most of the text's tokens."""
    from compression_core.models.students import token_pieces  # only now, because it imports Paddle

    counts = Counter(id_ for feature in text for id_ in feature.inputs["input_ids"])
    for name in names:
        try:
            with downloading():
                source = open_source(name, with_weights=False)
                pieces, _ = token_pieces(original.tokenizer, source.tokenizer)
                special = source.tokenizer.get_added_tokens_decoder()  # such as the unknown token
                ends = {text[0].inputs["input_ids"][end] for end in (0, -1)}
                whole = [len(pieces[id_]) == 1 and (id_ in ends or pieces[id_][0] not in special) for id_ in counts]
                if (
                    sum(n for n, is_whole in zip(counts.values(), whole, strict=True) if is_whole)
                    >= COVERAGE * counts.total()
                ):
                    source.weight_files()
                    return source
        except InputError as error:
            say(f"the student {name} cannot be had: {error}")
    say("going on without a pretrained student, since none of the short list is at hand and suits this text")
    return None
