"""Arrays within a line of JSON, bit for bit, and with no Python object for each number."""

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Listed
from logitd._interface.service import Json


def packed(array: NDArray[Any]) -> Json | list[Any]:
    if array.dtype == object and array.size and isinstance(array[0], Listed):
        parts = ([each.values, each.present] for each in array)
        return {"lists": [[packed(part) for part in both if part is not None] for both in parts]}
    if array.dtype == object:
        return list(array)
    data = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.str, "shape": array.shape, "data": data}


def unpacked(fields: Json | list[Any]) -> NDArray[Any]:
    if isinstance(fields, list):
        return np.fromiter(fields, object, len(fields))
    if "lists" in fields:
        return unpacked([Listed(*map(unpacked, parts)) for parts in fields["lists"]])
    return np.frombuffer(base64.b64decode(fields["data"]), fields["dtype"]).reshape(fields["shape"])
