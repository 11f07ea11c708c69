import json
from pathlib import Path

from logitd._interface.options import Options
from logitd._interface.service import Route
from logitd._opening import open_service
from tests.batch.support import batch, write
from tests.decisions.helpers import CALM, TEXT, choice, decide
from tests.remote.conftest import engine  # noqa: F401
from tests.serving.helpers import refusal

BODY = {"input": TEXT, "questions": [CALM, choice("sea", "fox")]}
SYSTEM_ONE = {"state": TEXT, "questions": {"q": {"type": "noul", "instructions": "Calm?"}}}


def test_a_replay_gives_the_same_answers_whatever_is_cached(cli, service):
    lines = [{"decision": BODY}, *[batch("a", Route.DECISIONS.value, **BODY)] * 2]
    lines.append(batch("b", Route.SYSTEMONE.value, **SYSTEM_ONE))
    own, first, second, other = cli("replay", write("in", lines), "--no-timings").results
    reply = decide(service, *BODY["questions"])
    assert own["answers"] == first["response"]["body"]["answers"] == reply["answers"]
    assert own["prompt_tokens"] == reply["usage"]["input_tokens"]
    assert first["response"]["body"] == second["response"]["body"]
    assert 0 < other["response"]["body"]["answers"]["q"]["noul"] < 1


def test_diff_finds_a_changed_answer(cli):
    lines = [{"decision": BODY}, batch("b", Route.SYSTEMONE.value, **SYSTEM_ONE)]
    assert cli("replay", write("in", lines), "-o", "a").status == 0
    assert cli("diff", "a", "a").status == 0
    own, other = map(json.loads, Path("a").read_text().splitlines())
    own["answers"][0]["probability"] = 1 - own["answers"][0]["probability"]
    figures = json.loads(cli("diff", "a", write("b", [own, other]), "--json").out)
    assert (figures["differing"], figures["changed_winners"]) == (1, 1)


def test_another_engine_cannot_decide(engine):  # noqa: F811
    with open_service(Options(model=engine.url)) as service:
        assert refusal(decide, service, CALM).status == 501
