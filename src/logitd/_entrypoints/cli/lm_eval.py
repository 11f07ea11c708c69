"""`logitd lm-eval`."""

import argparse
import importlib.util
import logging
import re
import sys

import typer

from logitd._entrypoints.cli.main import given_twice
from logitd._protocol.errors import LoadError, LogitdError, missing_extra

# In `key=value,...` or in JSON.
_MODEL_KEY = re.compile(r'(?:^|[,{])\s*"?(pretrained|peft|gguf_file|tokenizer|revision)"?\s*[=:]')


def lm_eval(ctx: typer.Context) -> None:
    """Run lm-evaluation-harness, with `--model logitd` registered."""
    _check_names_one_model(ctx.args)
    if importlib.util.find_spec("lm_eval") is None:
        raise missing_extra("This command", "lm-eval")
    from lm_eval.__main__ import cli_evaluate

    import logitd._entrypoints.lm_eval.model  # noqa: F401 - registers the model

    # The harness reads its arguments nowhere else.
    sys.argv = ["logitd lm-eval", *ctx.args]
    try:
        cli_evaluate()
    except LogitdError:
        raise
    except Exception as error:
        # Mistakes in arguments, tasks and data sets arrive as exceptions of every kind.
        logging.getLogger("lm_eval").debug("The harness stopped.", exc_info=True)
        raise LoadError(
            f"The harness stopped with {type(error).__name__}: {error}\n"
            "Set LMEVAL_LOG_LEVEL=DEBUG to see where."
        ) from error


def _check_names_one_model(arguments: list[str]) -> None:
    """Refuses a model that is named twice, where the harness would take the last."""
    parser = argparse.ArgumentParser("logitd lm-eval", add_help=False, allow_abbrev=False)
    parser.add_argument("--model", "-M", action="append", nargs="?", default=[])
    parser.add_argument("--model_args", "-a", action="extend", nargs="*", default=[])
    parser.add_argument("--adapter", action="append", nargs="?")
    given, _ = parser.parse_known_args(arguments)
    if given.adapter:
        raise LoadError(
            "The harness takes an adapter as --model logitd --model_args pretrained=BASE,peft=PATH."
        )
    if len(given.model) > 1:
        raise given_twice("--model")
    keys = [key for text in given.model_args for key in _MODEL_KEY.findall(text)]
    for key in keys:
        if keys.count(key) > 1:
            raise given_twice(f"In --model_args, {key}")
