"""The refusal of a `model` that is not served."""

from collections.abc import Sequence

from logitd._protocol.errors import RequestError
from logitd._protocol.validation import shown


def unknown_model(name: str, served: Sequence[str]) -> RequestError:
    """`served` is the base's name, and then its adapters'."""
    base, *adapters = served
    return RequestError(
        f"No model is named {shown(name)}. The base is {base}, and the adapters are: "
        f"{', '.join(adapters)}.",
        "model",
        "model_not_found",
        404,
    )
