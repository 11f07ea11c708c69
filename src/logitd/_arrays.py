"""The array types that pass between packages."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Places = NDArray[np.int64]


def shared_length(a: Ids, b: Ids) -> int:
    """Counts the leading elements that are equal."""
    length = min(len(a), len(b))
    (differing,) = np.nonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length
