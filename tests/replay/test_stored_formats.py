"""Files that release 0.1 wrote. Later releases must still open them, so never rewrite them."""

import json
import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parent / "formats" / "v1"
COMMANDS = {
    "results.jsonl": ["replay", "requests.jsonl", "--no-timings"],
    "scores.jsonl": ["perplexity", "corpus.jsonl", "--window", 8],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stored_output_can_be_resumed_and_compared(cli, name):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    stored = (STORED / name).read_bytes().splitlines(keepends=True)
    cli(*COMMANDS[name], "-o", "fresh")
    assert cli("diff", name, "fresh", "--tolerance", 1e-3).status == 0

    # Each release has its own fingerprint, and rightly refuses to go on with another's.
    state = json.loads(Path(f"{name}.resume").read_text())
    state["system_fingerprint"] = json.loads(Path("fresh.resume").read_text())["system_fingerprint"]
    Path(f"{name}.resume").write_text(json.dumps(state))
    Path(name).write_bytes(b"".join(stored)[:-9])
    finished = cli(*COMMANDS[name], "-o", name, "--resume")
    assert f"({len(stored) - 1} kept from before), 1 failed" in finished.err
    last = Path("fresh").read_bytes().splitlines(keepends=True)[-1]
    assert Path(name).read_bytes() == b"".join(stored[:-1]) + last
