"""Lists and fetches the files of a repository on the Hugging Face hub."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from logitd._protocol.errors import LoadError


def is_hub_id(name: str) -> bool:
    return bool(name) and not name.startswith((".", "/", "~")) and name.count("/") <= 1


def cached_files(name: str, revision: str | None) -> list[str]:
    with suppress(LoadError):
        folder = download(name, revision, [], offline=True)
        return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
    return []


def listed_files(name: str, revision: str | None) -> list[str]:
    from huggingface_hub import HfApi

    try:
        files = HfApi().model_info(name, revision=revision).siblings or []
    except Exception as error:
        raise _not_fetched(name, revision, error) from error
    return sorted(file.rfilename for file in files)


def download(name: str, revision: str | None, patterns: list[str], offline: bool = False) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class TerminalBar(tqdm):
        """Shows only on a terminal, and only for a download that takes a while."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options |= {"disable": not os.isatty(2), "delay": 1.0}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["onnx/*", "original/*", "runs/*", "checkpoint-*"],
                local_files_only=offline,
                tqdm_class=TerminalBar,
            )
        )
    except Exception as error:  # the hub's client raises many unrelated types
        raise _not_fetched(name, revision, error) from error


def _not_fetched(name: str, revision: str | None, error: Exception) -> LoadError:
    at = f" at revision '{revision}'" if revision else ""
    cause = " ".join(str(error).split()) or type(error).__name__
    return LoadError(
        f"The model '{name}' is not a folder, and could not be fetched from the hub{at}. "
        f"Check the name, and log in (hf auth login) if it is gated. The hub said: {cause}"
    )
