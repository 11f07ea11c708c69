"""Files that releases wrote. Later releases must still open them, so never rewrite them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.batch.support import batch, results_in, scored, state_of, write
from tests.support.tiny import write_llama

STORED = Path(__file__).parent / "formats"
COMMANDS = {
    "results.jsonl": ["replay", "requests.jsonl", "--no-timings"],
    "scores.jsonl": ["perplexity", "corpus.jsonl", "--window", 8],
}
RESUME = ["replay", "in", "--no-timings", "-o", "out", "--resume"]


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("other"), seed=1)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_version_1_output_can_be_compared_and_resumed_with_its_model(cli, other_model, name):
    shutil.copytree(STORED / "v1", ".", dirs_exist_ok=True)
    stored = Path(name).read_bytes().splitlines(keepends=True)
    cli(*COMMANDS[name], "-o", "fresh")
    assert cli("diff", name, "fresh").status == 0

    Path(name).write_bytes(b"".join(stored)[:-9])
    refused = cli(*COMMANDS[name], "-o", name, "--resume", "--model", other_model)
    assert "do not compute to the same values" in refused.err
    assert Path(name).read_bytes() == b"".join(stored)[:-9]
    assert Path(f"{name}.resume").read_bytes() == (STORED / "v1" / f"{name}.resume").read_bytes()

    finished = cli(*COMMANDS[name], "-o", name, "--resume")
    assert f"({len(stored) - 1} kept from before), 1 failed" in finished.err
    assert f"warning: {name} is from an earlier release" in finished.err
    last = Path("fresh").read_bytes().splitlines(keepends=True)[-1]
    assert Path(name).read_bytes() == b"".join(stored[:-1]) + last
    assert state_of(name) == state_of("fresh")


def as_version_1(cli, lines):
    """Runs the lines, and leaves beside them the resume file that release 0.1 would have."""
    write("in", lines)
    cli(*RESUME)
    state = json.loads(Path("out.resume").read_text())
    del state["models"], state["rows"], state["outputs"]
    write("out.resume", [state | {"version": 1, "system_fingerprint": "fp_old"}])


SAMPLED = {"prompt": "the", "max_tokens": 8, "ignore_eos": True}
UNTELLING = [scored([5]), scored([99999]), {"completion": {"prompt": "a", "max_tokens": 0}}]


@pytest.mark.parametrize(
    "telling", [{"completion": SAMPLED}, batch("b", **SAMPLED), scored("the keeper counted")]
)
def test_version_1_is_judged_by_lines_that_depend_on_the_model(cli, other_model, telling):
    as_version_1(cli, [*UNTELLING * 9, telling])
    assert "do not compute" in cli(*RESUME, "--model", other_model).err
    assert "(28 kept from before)" in cli(*RESUME).err


def test_a_corrected_line_does_not_stop_version_1_from_resuming(cli):
    as_version_1(cli, [scored("a b"), scored("the keeper counted")])
    corrected, same = map(json.loads, Path("out").read_text().splitlines())
    corrected["choices"][0]["logprobs"]["token_logprobs"][1] -= 1
    write("out", [corrected, same])
    assert cli(*RESUME).status == 0


def test_the_outages_that_version_1_recorded_are_run_again(cli):
    as_version_1(cli, [scored("a b")] * 2)
    whole = Path("out").read_text()
    outage = {"line": 2, "error": "away", "status": 502, "code": "remote_error"}
    write("out", [whole.splitlines()[0], outage])
    assert "(1 kept from before), 0 failed" in cli(*RESUME).err
    assert Path("out").read_text() == whole


@pytest.mark.parametrize("name", COMMANDS)
def test_a_version_2_output_resumes_with_the_results_that_wait_beside_it(cli, name):
    shutil.copytree(STORED / "v2", ".", dirs_exist_ok=True)
    written, early = results_in(name)
    assert len(written) == len(early) == 2
    finished = cli(*COMMANDS[name], "-o", name, "--resume")
    assert "(4 kept from before), 0 failed" in finished.err
    cli(*COMMANDS[name], "-o", "fresh")
    assert cli("diff", name, "fresh").status == 0


def test_a_version_3_journal_of_scores_resumes(cli):
    shutil.copytree(STORED / "v3", ".", dirs_exist_ok=True)
    command = ["score", "rows.csv", "--by", "token", "--top-k", 1, "-o"]
    assert "(256 kept from before), 1 failed" in cli(*command, "tokens.csv", "--resume").err
    cli(*command, "fresh.csv")
    assert Path("tokens.csv").read_bytes() == Path("fresh.csv").read_bytes()


def test_a_version_3_journal_of_a_comparison_resumes(cli, other_model):
    shutil.copytree(STORED / "v3", ".", dirs_exist_ok=True)
    Path("other").symlink_to(other_model)
    command = ["compare", "corpus.jsonl", "--against", "other", "--json", "-o"]
    resumed = cli(*command, "kl.jsonl", "--resume")
    assert "(2 kept from before)" in resumed.err
    assert "(1 kept from before)" in resumed.err
    assert resumed.out == cli(*command, "fresh").out
    assert Path("kl.jsonl").read_bytes() == Path("fresh").read_bytes()
