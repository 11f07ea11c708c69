"""Turns the harness's `--model_args` into a service's options."""

import dataclasses
import glob
import os
from pathlib import Path

from logitd._entrypoints.python.options import make_options
from logitd._interface.options import DEFAULT_MODEL, Options
from logitd._interface.service import Json
from logitd._models.gguf.file import shards
from logitd._models.loading import hub
from logitd._models.loading.checkpoint import Checkpoint
from logitd._models.loading.locate import locate
from logitd._protocol.errors import LoadError

_OURS = (
    "backend",
    "cache_memory",
    "device",
    "draft",
    "draft_model",
    "dtype",
    "max_context",
    "revision",
    "threads",
    "tokenizer",
    "trust_remote_code",
)
_FILES = ("peft", "gguf_file")


def read_options(pretrained: str | None, given: Json) -> Options:
    if unknown := given.keys() - {*_OURS, *_FILES}:
        raise LoadError(
            f"--model logitd does not take {', '.join(sorted(unknown))}. Its options for the "
            f"model are pretrained, {', '.join(_FILES + _OURS)}."
        )
    model = str(pretrained or os.environ.get("LOGITD_MODEL") or DEFAULT_MODEL)
    if "://" in model:
        raise LoadError("To evaluate a server, use --model local-completions with its base_url.")
    values = {name: os.environ.get(f"LOGITD_{name.upper()}") or None for name in _OURS}
    values |= {name: given[name] for name in _OURS if given.get(name) is not None}
    # "auto" is `hf`'s default, and the harness reads a revision such as 1000 as a number.
    values["dtype"] = None if values["dtype"] == "auto" else values["dtype"]
    revision = values["revision"] = values["revision"] and str(values["revision"])

    if file := given.get("gguf_file"):
        model, values["revision"] = str(_gguf_path(model, str(file), revision)), None
    if peft := given.get("peft"):
        if revision not in (None, "main") and not Path(str(peft)).expanduser().exists():
            raise LoadError(
                f"`hf` would take the adapter {peft} at the revision {revision} too, which logitd "
                "cannot do. Download that revision, and give its folder as peft."
            )
        values["adapter"] = str(peft)
        # `hf` never reads the tokenizer or the template that was saved with an adapter.
        if not values["tokenizer"]:
            base = locate(model, values["revision"])
            values["tokenizer"] = str(base.folder) if isinstance(base, Checkpoint) else None
    return dataclasses.replace(make_options(model, **values), fair=False)


def _gguf_path(model: str, file: str, revision: str | None) -> Path:
    """Finds the file in the folder or the repository `model`, unless it is a path by itself."""
    folder = Path(model).expanduser()
    if Path(file).is_file():
        return Path(file)
    if hub.is_hub_id(model) and not folder.exists():
        folder = hub.download(model, revision, [glob.escape(shard) for shard in shards(file)])
    if not (folder / file).is_file():
        raise LoadError(f"gguf_file is {file}, and {model} has no such file.")
    return folder / file
