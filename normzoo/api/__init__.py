"""The public functions, and the objects that they return. The command line calls these too."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

PathLike = str | os.PathLike[str]
Source = PathLike | Mapping[str, Any]  # a file, the name of a packaged one, or its content
Overrides = Mapping[str, Any] | Sequence[str] | None


def as_source(source: Source) -> str | Mapping[str, Any]:
    if not isinstance(source, str | os.PathLike | Mapping):
        raise TypeError(f"Expected a file, a name or a mapping of keys, not a {type(source).__name__}.")
    return source if isinstance(source, Mapping) else os.fspath(source)
