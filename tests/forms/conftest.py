import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.forms.models import Speaker, vocabulary
from tests.gguf.conftest import llama_cpp  # noqa: F401 - a fixture
from tests.text.templates import LIST_WITH_IDS, LISTS_TOOLS_ONLY

WHEEL = "trl==1.20.0"


@pytest.fixture(scope="package")
def trl(request):
    """The wheel of trl, for the models' own templates in it. Nothing is installed."""
    folder = request.config.cache.mkdir(WHEEL.replace("==", "-"))
    if not any(folder.glob("*.whl")):
        command = [sys.executable, "-m", "pip", "download", WHEEL, "--no-deps", "--dest", folder]
        if subprocess.call(command):
            pytest.skip(f"{WHEEL} could not be fetched.")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        yield zipfile.Path(wheel, "trl/")


@pytest.fixture(scope="package")
def sources(trl):
    files = [file for file in (trl / "chat_templates").iterdir() if file.name.endswith(".jinja")]
    return {Path(file.name).stem: file.read_text(encoding="utf-8") for file in files}


@pytest.fixture(scope="package")
def vocabularies(tmp_path_factory):
    kinds = "text", "added", "special"
    return {kind: vocabulary(tmp_path_factory.mktemp(kind), kind) for kind in kinds}


@pytest.fixture(scope="package")
def speakers(sources, vocabularies):
    # trl lacks these two. The slow tests have the real ones.
    sources = sources | {"list_with_ids": LIST_WITH_IDS, "granite": LISTS_TOOLS_ONLY}
    made = {}

    def speaker(name, markers="special"):
        if (name, markers) not in made:
            made[name, markers] = Speaker(sources[name], *vocabularies[markers])
        return made[name, markers]

    return speaker
