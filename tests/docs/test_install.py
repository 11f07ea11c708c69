"""The README's commands, on a copy of the sources and with none of the tests' packages."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
COMMANDS = re.findall(r"^\$ (.*)$", README, re.M)
SOURCES = ["src", "csrc", "examples", "CMakeLists.txt", "pyproject.toml", "README.md", "LICENSE"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_first_command_installs_without_torch_and_scores(tmp_path, monkeypatch):
    # Byte-compiling every package takes a third of the time.
    monkeypatch.setenv("PIP_COMPILE", "0")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
        else:
            shutil.copy(ROOT / name, tmp_path)
    output = subprocess.check_output(["bash", "-c", COMMANDS[0]], cwd=tmp_path)

    results = {line["id"]: line for line in map(json.loads, output.splitlines())}
    shown = re.findall(r"^ *(\w[\w ]*?) +(\d+) +(-[\d.]+) ", README, re.M)
    assert len(shown) == 3
    for name, tokens, logprob in shown:
        assert (results[name]["tokens"], f"{results[name]['logprob']:.2f}") == (
            int(tokens),
            logprob,
        )
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    assert not (packages / "torch").exists()
    for shipped in "include/logitd_sampler.h", "_entrypoints/http/static/index.html", "py.typed":
        assert (packages / "logitd" / shipped).is_file()


def test_the_second_command_is_the_one_that_ci_runs():
    assert COMMANDS[1] in (ROOT / ".ci/run").read_text().splitlines()
