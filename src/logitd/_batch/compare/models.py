"""What can be known of the models, and refused, before any of them is loaded."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from logitd._interface.options import UNNAMED, Options
from logitd._models.loading.locate import Located
from logitd._protocol.errors import LoadError
from logitd._serving.local import find_model


class Contender(NamedTuple):
    options: Options
    bytes: int
    """Of the files that hold its weights."""

    @property
    def name(self) -> str:
        model, adapter = self.options.model, self.options.applied_adapter
        name = model if adapter is None else f"{model} + {adapter}"
        # A file's name may hold bytes that JSON cannot.
        return name.encode(errors="backslashreplace").decode()


class Models(NamedTuple):
    reference: Contender
    candidates: list[Contender]
    vocabulary: list[bytes]
    """What each id spells, for every row of the head."""
    has_twin: bool
    """Whether some candidate is the reference itself."""


def survey(options: Options, candidates: Sequence[str]) -> Models:
    """Find and check the models. `options` are the reference's."""
    everyone = _everyone(options, candidates)
    for each in everyone:
        if each.is_remote:
            raise LoadError(
                f"{each.model} is a server, and a comparison needs the whole of each "
                "distribution, which no server sends. Give a local model."
            )
    reference, vocabulary = _read(everyone[0])
    checkpoints = [reference]
    for each in everyone[1:]:
        checkpoint, other = _read(each)
        if difference := _difference(vocabulary, other):
            raise LoadError(
                f"{options.model} and {each.model} have different vocabularies ({difference}), so "
                "there is no KL between them. Run logitd perplexity on each, and compare their "
                "bits_per_byte."
            )
        checkpoints.append(checkpoint)
    # Last, as this may download them.
    files = [[file.resolve() for file in each.weight_files] for each in checkpoints]
    sizes = (sum(file.stat().st_size for file in each) for each in files)
    first, *others = map(Contender, everyone, sizes)
    return Models(first, others, vocabulary, has_twin=files[0] in files[1:])


def _everyone(options: Options, candidates: Sequence[str]) -> list[Options]:
    """The reference first. With no other candidate, the adapters are compared with their base."""
    bare = replace(options, adapter=None)
    if candidates:
        others = (replace(bare, model=name, revision=None) for name in candidates)
        return [options.with_adapter_applied(), *others]
    if not options.adapter:
        raise LoadError("There is no candidate to compare with the reference. Give --against.")
    return [bare, *(replace(bare, adapter={UNNAMED: path}) for path in options.adapter.values())]


def _read(options: Options) -> tuple[Located, list[bytes]]:
    checkpoint, tokenizer, _ = find_model(options)
    config = checkpoint.config.get("text_config") or checkpoint.config
    rows = config.get("vocab_size")
    rows = rows if isinstance(rows, int) else tokenizer.size
    return checkpoint, tokenizer.token_bytes[:rows] + [b""] * (rows - tokenizer.size)


def _difference(ours: list[bytes], theirs: list[bytes]) -> str | None:
    if len(ours) != len(theirs):
        return f"{len(ours):,} tokens and {len(theirs):,}"
    for token, pair in enumerate(zip(ours, theirs, strict=True)):
        # A row that only pads the head has a name in some files, and none in others.
        if all(pair) and pair[0] != pair[1]:
            first, second = (data.decode(errors="backslashreplace") for data in pair)
            return f"id {token} is {first!r} and {second!r}"
    return None
