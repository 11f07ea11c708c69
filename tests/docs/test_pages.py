"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.reference import SMOLLM2
from tests.support.server import running_server

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SLOW_PAGES = {"lm-eval.md"}


def examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```$", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def url():
    with running_server(SMOLLM2) as url:
        yield url


def marked(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW_PAGES))


@pytest.mark.parametrize("page", list(map(marked, filter(examples, PAGES))))
def test_examples_run(page, url, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {}
    for language, code in examples(page):
        code = code.replace("http://127.0.0.1:8080", url)
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            shell = ["bash", "-euo", "pipefail", "-c", code]
            output = subprocess.run(shell, stdout=subprocess.PIPE, text=True, check=True).stdout
            assert '"error"' not in output
    names.clear()


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
