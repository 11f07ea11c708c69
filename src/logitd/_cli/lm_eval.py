"""`logitd lm-eval`."""

import importlib.util
import logging
import sys

import typer

from logitd._protocol.errors import LoadError, LogitdError, missing_extra


def lm_eval(ctx: typer.Context) -> None:
    """Run lm-evaluation-harness, with `--model logitd` registered."""
    if importlib.util.find_spec("lm_eval") is None:
        raise missing_extra("This command", "lm-eval")
    from lm_eval.__main__ import cli_evaluate

    import logitd._integrations.lm_eval  # noqa: F401 - registers the model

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
