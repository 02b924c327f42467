"""The error for a user's mistake."""

import importlib
from types import ModuleType


class UserError(Exception):
    """The command line prints its message, without a traceback, and exits 2."""


class SettingError(UserError):
    """About one config key. `Origins.naming` adds the file that set it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}.")
        self.key, self.problem = key, problem


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs {error.name}, which is not installed. Run `pip install {module.split('.')[0]}`; "
            f"it is normzoo's `{extra}` extra."
        ) from None
