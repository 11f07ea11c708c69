"""What can be known of the models, and refused, before any of them is loaded."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from logitd._backends.base import DTYPES
from logitd._interface.options import UNNAMED, Options
from logitd._models.loading.locate import Located
from logitd._protocol.errors import LoadError
from logitd._serving.local import find_model
from logitd._text.tokenizer.vocabulary import first_difference


class Against(NamedTuple):
    """The candidates: each of the models, in each of the dtypes."""

    models: Sequence[str]
    """With none, the reference, or its adapters if there are no dtypes either."""
    dtypes: Sequence[str] = ()
    """With none, the reference's."""


class Contender(NamedTuple):
    options: Options
    bytes: int
    """Of the files that hold its weights."""
    names_dtype: bool = False

    @property
    def name(self) -> str:
        model, adapter = self.options.model, self.options.applied_adapter
        name = model if adapter is None else f"{model} + {adapter}"
        name += f" in {self.options.dtype}" * self.names_dtype
        # A file's name may hold bytes that JSON cannot.
        return name.encode(errors="backslashreplace").decode()


class Models(NamedTuple):
    reference: Contender
    candidates: list[Contender]
    vocabulary: list[bytes]
    """What each id spells, for every row of the head."""
    has_twin: bool
    """Whether some candidate is the reference itself."""


def survey(options: Options, against: Against) -> Models:
    """Find and check the models. `options` are the reference's."""
    everyone = _everyone(replace(options, draft_model=None), against)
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
        shared = min(len(vocabulary), len(other))
        is_padding = not any(vocabulary[shared:] + other[shared:])
        compared = (vocabulary[:shared], other[:shared]) if is_padding else (vocabulary, other)
        if difference := first_difference(*compared):
            raise LoadError(
                f"{options.model} and {each.model} have different vocabularies ({difference}), so "
                "there is no KL between them. Run logitd perplexity on each, and compare their "
                "bits_per_byte."
            )
        checkpoints.append(checkpoint)
        vocabulary += other[len(vocabulary) :]
    # Last, as this may download them.
    files = [[file.resolve() for file in each.weight_files] for each in checkpoints]
    sizes = (sum(file.stat().st_size for file in each) for each in files)
    first, *others = map(Contender, everyone, sizes)
    others = [each._replace(names_dtype=bool(against.dtypes)) for each in others]
    return Models(first, others, vocabulary, has_twin=files[0] in files[1:])


def _everyone(options: Options, against: Against) -> list[Options]:
    """The reference first. With no other candidate, the adapters are compared with their base."""
    bare = replace(options, adapter=None)
    if unknown := [dtype for dtype in against.dtypes if dtype not in DTYPES]:
        raise LoadError(f"--against-dtype must be one of {', '.join(DTYPES)}, not {unknown[0]!r}.")
    if against.models or against.dtypes:
        reference = options.with_adapter_applied()
        others = [replace(bare, model=name, revision=None) for name in against.models]
        pairs = product(others or [reference], [*against.dtypes] or [options.dtype or "float32"])
        return [reference, *(replace(model, dtype=dtype) for model, dtype in pairs)]
    if not options.adapter:
        raise LoadError(
            "There is no candidate to compare with the reference. Give --against or "
            "--against-dtype."
        )
    return [bare, *(replace(bare, adapter={UNNAMED: path}) for path in options.adapter.values())]


def _read(options: Options) -> tuple[Located, list[bytes]]:
    checkpoint, tokenizer, _ = find_model(options)
    config = checkpoint.config.get("text_config") or checkpoint.config
    rows = config.get("vocab_size")
    rows = rows if isinstance(rows, int) else tokenizer.size
    return checkpoint, tokenizer.token_bytes[:rows] + [b""] * (rows - tokenizer.size)
