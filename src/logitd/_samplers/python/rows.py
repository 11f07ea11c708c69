"""Checks the rows of logprobs that a Python sampler gives back."""

import numpy as np

from logitd._arrays import Floats


def edited_row(given: object, shown: Floats) -> Floats | None:
    """Checks an edited row. Returns a float32 copy with its masks, or None if unchanged.

    The message of its `ValueError` names what was given, as in "it returned ...".
    """
    try:
        array = np.asanyarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{described(given)} that NumPy cannot read ({error})") from None
    wanted = f"and a row is {len(shown):,} logprobs, one for each token"
    if not array.ndim:
        raise ValueError(f"{described(given)}, {wanted}")
    if array.shape != shown.shape:
        raise ValueError(f"an array of shape {array.shape}, {wanted}")
    if array.dtype.kind not in "fiu":
        raise ValueError(f"an array of {array.dtype.name}, {wanted}")
    with np.errstate(over="ignore"):
        row: Floats = np.ma.filled(array.astype(np.float32), -np.inf)
    if (row == shown).all():
        return None
    # Before the checks, since arithmetic on a masked token's -inf easily gives NaN.
    np.putmask(row, shown == -np.inf, -np.inf)
    if not (highest := row.max()) < np.inf:
        token = int(np.argmin(row < np.inf))
        raise ValueError(f"a row with {'NaN' if np.isnan(row[token]) else '+inf'} at token {token}")
    if highest == -np.inf and shown.max() > -np.inf:
        raise ValueError("a row that masks every token that could be drawn")
    return row if highest > -np.inf else None


def described(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
