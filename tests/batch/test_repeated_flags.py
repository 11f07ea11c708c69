"""A command runs one model, so a second is refused and not taken in place of the first."""

import sys

import pytest

from logitd._entrypoints.cli import llm_server

COMMANDS = [
    ["serve"],
    ["replay", "in"],
    ["score", "in"],
    ["classify", "in", "--labels", "a,b"],
    ["perplexity", "in"],
    ["compare", "in", "--against", "./c"],
    ["sampler", "run", "in"],
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize("flag", ["--model", "--tokenizer", "--revision", "--content-filter"])
def test_a_flag_given_twice_is_refused(flag, command, cli):
    finished = cli(*command, flag, "./a", f"{flag}=./b")
    assert finished.status == 2
    assert f"{flag} is given twice" in finished.err


def test_llm_server_refuses_it(cli, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["llm-server", "--model", "./a", "--model", "./b"])
    with pytest.raises(SystemExit, match="2"):
        llm_server.main()
    assert "--model is given twice" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--model logitd -M hf", "--model is given twice"),
        ("run --model=logitd --model logitd", "--model is given twice"),
        ("--model_args pretrained=./a,threads=1,pretrained=./b", "pretrained is given twice"),
        ('-a peft=./a --model_args {"peft":"./b"}', "peft is given twice"),
        ("--model ./a --adapter ./b", "pretrained=BASE,peft=PATH"),
    ],
)
def test_lm_eval_refuses_it(arguments, named, cli):
    finished = cli("lm-eval", *arguments.split())
    assert finished.status == 2
    assert named in finished.err


def test_a_value_that_looks_like_the_flag_is_not_counted(cli, tiny_model):
    finished = cli("score", "absent", "--field", "--model", "--model", tiny_model)
    assert "absent" in finished.err
