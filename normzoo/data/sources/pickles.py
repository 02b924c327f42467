"""Reads CIFAR's pickles without importing or calling anything that they name."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np


class _Inert:
    """Stands in for numpy's array and dtype, and only keeps what it is given."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _latin1(text: str, encoding: str) -> bytes:
    return text.encode("latin1")  # how protocol 2 spells Python 3's bytes


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _Inert,
    ("numpy", "dtype"): _Inert,
    ("numpy.core.multiarray", "_reconstruct"): _Inert,
    ("numpy.core.numeric", "_frombuffer"): _Inert,
    ("_codecs", "encode"): _latin1,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get((module.replace("._core", ".core"), name))
        if stand_in is None:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no CIFAR file does; nothing was run")
        return stand_in


def as_text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


def read_pickle(path: Path) -> dict[str, Any]:
    """Returns a dict of plain values and integer arrays."""
    with path.open("rb") as file:
        content = _Unpickler(file, encoding="bytes").load()
    return {as_text(key): _array(value) if isinstance(value, _Inert) else value for key, value in content.items()}


def _array(inert: _Inert) -> np.ndarray:
    if inert.state is not None:
        _, shape, dtype, is_fortran, buffer = inert.state
    else:
        buffer, dtype, shape, order = inert.arguments
        is_fortran = order == "F"
    code = as_text(dtype.arguments[0])
    if code not in ("u1", "i4", "i8"):
        raise ValueError(f"it holds an array of type {code}, not of bytes or integers")
    return np.frombuffer(buffer, as_text(dtype.state[1]) + code).reshape(shape, order="F" if is_fortran else "C")
