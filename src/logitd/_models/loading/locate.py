"""From `--model` and `--tokenizer` to a checkpoint, its tokenizer and its chat template."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path, PurePath

from logitd._models.gguf.checkpoint import GgufCheckpoint, model_files
from logitd._models.gguf.file import is_gguf
from logitd._models.gguf.metadata import quoted
from logitd._models.gguf.text import GgufVocabulary, read_templates
from logitd._models.loading import hub
from logitd._models.loading import token_ids as ordinary
from logitd._models.loading.adapter import CONFIG_NAME, Adapter
from logitd._models.loading.checkpoint import WEIGHT_NAMES, Checkpoint, find_folder, small_files
from logitd._models.loading.damage import check_tail
from logitd._models.loading.pairing import check_pair
from logitd._protocol.errors import LoadError
from logitd._text.chat.template import ChatTemplate, read_sources
from logitd._text.tokenizer.loading import has_tokenizer
from logitd._text.tokenizer.tokenizer import Tokenizer, stated_ends

AnyCheckpoint = Checkpoint | GgufCheckpoint

_WEIGHTS = re.compile(r"[^/]*\.safetensors|(pytorch|adapter)_model[^/]*\.bin")

_log = logging.getLogger("logitd")


class AdaptedCheckpoint:
    def __init__(self, base: AnyCheckpoint, adapter: Adapter) -> None:
        check_pair(base, adapter)
        self.base, self.adapter = base, adapter
        self.name, self.config = adapter.name, base.config

    @property
    def weight_files(self) -> list[Path]:
        return [*self.base.weight_files, self.adapter.weight_file]

    @property
    def digest(self) -> str:
        return self.base.digest + self.adapter.digest


Located = AnyCheckpoint | AdaptedCheckpoint


def locate(
    model: str | os.PathLike[str], revision: str | None, adapter: str | Path | None = None
) -> Located:
    """Find a model, and the adapter that it runs with. Its weights are not loaded."""
    found = _find(os.fspath(model), revision)
    if adapter is not None:
        return adapt(_as_base(found), adapter)
    return AdaptedCheckpoint(_base_of(found), found) if isinstance(found, Adapter) else found


def adapt(model: Located, path: str | Path) -> AdaptedCheckpoint:
    """Put the adapter at `path` on a model, in place of any that lies beside its weights."""
    base = _as_base(model.adapter) if isinstance(model, AdaptedCheckpoint) else model
    adapted = AdaptedCheckpoint(base, adapter := Adapter.resolve(path))
    # A tuned model has the shape of its base, and a copy keeps only the name.
    if PurePath(adapter.base_name).name.lower() not in base.name.lower():
        _log.warning(
            "The adapter %s says that its base is %r, and runs on %s.",
            adapter.name,
            adapter.base_name,
            base.name,
        )
    return adapted


def own_adapter(model: Located, subfolder: str) -> Adapter:
    """The adapter that a checkpoint keeps in a folder of its own."""
    assert isinstance(model, Checkpoint)
    model.file(f"{subfolder}/adapter_model.safetensors")
    adapter = Adapter.resolve(model.folder / subfolder)
    check_pair(model, adapter)
    return adapter


def needs_cpu_backend(model: str, revision: str | None) -> bool:
    """Whether it is a GGUF file or an adapter. No weights are fetched."""
    if is_gguf(Path(model).expanduser()):
        return True
    with suppress(LoadError):  # It may be a folder that only other machines have.
        if _gguf_repository(model, revision) is not None:
            return True
        return (find_folder(model, revision)[0] / CONFIG_NAME).is_file()
    return False


def _base_of(adapter: Adapter) -> AnyCheckpoint:
    """Finds an adapter's base. Weights beside it count in a folder, but not on the hub.

    There they tend to have the adapter merged in already.
    """
    name = adapter.base_name
    if (not adapter.commit or not name) and (beside := _model_beside(adapter)):
        _log.info("%s holds a model and an adapter, and runs with the adapter.", adapter.name)
        return beside
    advice = (
        f"Give the base as --model, with --adapter {adapter.name} (in Python, adapter=; for "
        "lm-eval, pretrained= and peft=)."
    )
    if not name:
        raise LoadError(f"The adapter {adapter.name} does not name its base. {advice}")
    try:
        revision = None if Path(name).expanduser().exists() else adapter.config.get("revision")
        base = _as_base(_find(name, revision or None))
    except (LoadError, PermissionError) as error:
        raise LoadError(f"Cannot open the base of {adapter.name}. {error} {advice}") from error
    if "bitsandbytes" in str(base.config.get("quantization_config")):
        raise LoadError(
            f"The base of {adapter.name}, {name}, is quantised with bitsandbytes, so the model "
            f"that it was made from must stand in for it. {advice}"
        )
    return base


def _as_base(found: AnyCheckpoint | Adapter) -> AnyCheckpoint:
    if not isinstance(found, Adapter):
        return found
    if beside := _model_beside(found):
        return beside
    raise LoadError(
        f"An adapter runs on a base model, and {found.name} is itself an adapter, of "
        f"{found.base_name or 'a model that it does not name'}."
    )


def _find(name: str, revision: str | None) -> AnyCheckpoint | Adapter:
    path = Path(name).expanduser()
    if (files := _gguf_repository(name, revision)) is not None:
        return _whole(GgufCheckpoint.fetch(name, revision, files))
    if is_gguf(path):
        if revision is not None:
            raise LoadError(f"--revision applies to hub models, and {name} is a file.")
        return _whole(GgufCheckpoint(name, path))
    folder, commit = find_folder(name, revision)
    if (folder / CONFIG_NAME).is_file():
        return Adapter(name, folder, commit)
    return Checkpoint(name, folder, commit)


def _gguf_repository(name: str, revision: str | None) -> list[str] | None:
    """The files of the hub repository, if the name stands for a GGUF file in one."""
    path = Path(name).expanduser()
    if not hub.is_hub_id(name) or path.exists():
        return None
    if ":" in name:
        return _files(name.partition(":")[0], revision)
    if not is_gguf(path) and not _has_weights(hub.cached_files(name, revision)):
        with suppress(LoadError):  # The checkpoint's own attempt will give the cause.
            # Many repositories of GGUF files have a config.json too.
            if model_files(files := _files(name, revision)) and not _has_weights(files):
                return files
    return None


def _whole(checkpoint: GgufCheckpoint) -> GgufCheckpoint:
    tensors = checkpoint.file.tensors.values()
    for path in checkpoint.weight_files:
        check_tail(path, (tensor for tensor in tensors if tensor.path == path))
    return checkpoint


def _model_beside(adapter: Adapter) -> Checkpoint | None:
    """Finds a model beside an adapter. Many come with a config.json alone, which is no model."""
    name, folder, commit = adapter.name, adapter.folder, adapter.commit
    if not (folder / "config.json").exists():
        return None
    files = os.listdir(folder)
    if commit:
        with suppress(LoadError):
            files += hub.listed_files(name, commit)
    if not any(file.startswith(WEIGHT_NAMES) for file in files):
        return None
    return Checkpoint(name, folder, commit)


def _files(repository: str, revision: str | None) -> list[str]:
    """Lists a repository's files, or offline the GGUF models that the cache holds."""
    try:
        return hub.listed_files(repository, revision)
    except LoadError:
        if model_files(cached := hub.cached_files(repository, revision)):
            return cached
        raise


def _has_weights(files: list[str]) -> bool:
    return any(map(_WEIGHTS.fullmatch, files))


def load_text(
    checkpoint: Located, supplied: str | os.PathLike[str] | None, trust_remote_code: bool
) -> tuple[Tokenizer, ChatTemplate]:
    """Loads the model's tokenizer and chat template, or those that were supplied.

    A supplied tokenizer brings its template if it has one, and the model's ends still count.
    What was saved with an adapter counts as supplied, as training may have changed it.
    """
    folder = None if supplied is None else _tokenizer_folder(os.fspath(supplied))
    sources, origin = folder and read_sources(folder), f"--tokenizer {supplied}"
    if isinstance(checkpoint, AdaptedCheckpoint):
        adapter, checkpoint = checkpoint.adapter, checkpoint.base
        sources = sources or read_sources(adapter.folder)
        if folder is None and has_tokenizer(adapter.folder):
            origin, folder = f"The tokenizer of the adapter {adapter.name}", adapter.folder
    expected: dict[str, int] = {}
    if isinstance(checkpoint, Checkpoint):
        own, ends = checkpoint.folder, stated_ends(checkpoint.folder)
        tokenizer = Tokenizer.load(folder or own, trust_remote_code=trust_remote_code, ends=ends)
        sources = sources or read_sources(own)
        if folder not in (None, own):
            expected = ordinary.ids_in_folder(own, trust_remote_code)
    else:
        metadata = checkpoint.file.metadata
        vocabulary = GgufVocabulary(metadata)
        sources = sources or read_templates(metadata)
        if folder is None:
            tokenizer = vocabulary.tokenizer()
        else:
            ends = vocabulary.eos_ids
            tokenizer = Tokenizer.load(folder, trust_remote_code=trust_remote_code, ends=ends)
            expected = ordinary.ids_in_gguf(vocabulary)
    if (misplaced := ordinary.first_misplaced(expected, tokenizer)) is not None:
        raise LoadError(
            f"{origin} is not the tokenizer of {checkpoint.name}: they differ in the id of "
            f"{quoted(misplaced)}, so the model would read another text."
        )
    return tokenizer, ChatTemplate(sources, tokenizer)


def _tokenizer_folder(name: str) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.exists() or not hub.is_hub_id(name):
        raise LoadError(f"--tokenizer takes a folder or a hub id, and '{name}' is neither.")
    return small_files(name, None)
