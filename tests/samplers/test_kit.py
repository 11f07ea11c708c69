"""`logitd sampler build` and `logitd sampler run`."""

import base64
import importlib.util
import re
import sys
from pathlib import Path

import pytest

from logitd._entrypoints.cli.main import main
from tests.samplers.support import complete
from tests.support.samplers import compile_c

SHOW_OFF = r"""
#include <logitd_sampler.h>

__attribute__((noinline)) static void give_up(Ctx *ctx) { fail(ctx, "\x1b[2Jgoodbye"); }

void sampler_step(Ctx *ctx) {
    ctx->n_next = 0;
    if (ctx->step == 0) {
        ctx->next[ctx->n_next++] = (Next){.op = OP_TEXT, .n = 3, .data = "x\x1bq"};
        add_next(ctx, 0, OP_SAMPLE);
        log_text(ctx, "one\n\x1b]0;two\a\n");
    } else if (ctx->args_len) {
        give_up(ctx);
    } else {
        Next *next = add_next(ctx, 0, OP_EMIT);
        next->back = 1;
        next->score = 2.5;
        ctx->result = "\x1b[1m";
        ctx->result_len = 4;
    }
}
"""


@pytest.fixture
def logitd_sampler(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["logitd", "sampler", *map(str, arguments)])
        monkeypatch.setattr("logitd._entrypoints.cli.main.log_to_stderr", lambda: None)
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return run


def test_build_then_run_shows_each_step(logitd_sampler, tiny_model, tmp_path):
    source = tmp_path / "show off.c"
    source.write_text(SHOW_OFF)
    assert logitd_sampler("build", source)[0] == 0
    run = ["run", tmp_path / "show off.wasm", "--prompt", "The", "--seed", 1, "--threads", 1]
    run += ["--model", tiny_model, "--cache-memory", "1MB"]

    status, out, _ = logitd_sampler(*run)
    assert status == 0
    assert re.sub(r'row 1 ".*"', "row 1", out).splitlines() == [
        "step 0",
        r'  row 0 "" -> fork: append "x\x1bq" | sample',
        "  log: one",
        r"  log: \x1b]0;two\x07",
        "step 1",
        r'  row 0 "x\x1bq" -> back 1, emit (score 2.5)',
        "  row 1 -> drop",
        "",
        r'choice 0 (stop, score 2.5): "x\x1b"',
        r"result: \x1b[1m",
        "seed: 1",
    ]

    status, out, err = logitd_sampler(*run, "--args", "fail")
    assert (status, out.splitlines()[0]) == (1, "step 0")
    assert re.search(r"step 1.*give_up.*\\x1b\[2Jgoodbye", err, re.DOTALL)
    assert "\x1b" not in out + err

    status, _, err = logitd_sampler("run", source, *run[2:])
    assert status == 2
    assert "logitd sampler build" in err


def test_build_says_what_is_wrong(logitd_sampler, tmp_path, monkeypatch):
    source = tmp_path / "broken.c"
    source.write_text("void f(void) { undeclared = 1; }")
    for arguments, cause in [
        ([source], "undeclared"),
        ([source, "-o", source], "overwrite"),
        ([__file__], "not a C file"),
        ([tmp_path / "absent.c"], "does not exist"),
    ]:
        status, _, err = logitd_sampler("build", *arguments)
        assert (status, cause in err) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["broken.c"]

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert 'pip install ".[ziglang]"' in logitd_sampler("build", source)[2]


def test_the_manuals_program_does_what_it_says(lm, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "sampler-programs.md").read_text()
    source = tmp_path / "manual.c"
    source.write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    program = compile_c(source)
    assert str(tmp_path).encode() not in base64.b64decode(program)

    (choice,) = complete(lm, sampler_wasm=program, max_tokens=12, logit_bias={40: 100}).choices
    assert choice.text.startswith(" Well,")
    assert choice.token_ids[-4:].count(40) == 2
