"""The registry of residual schemes, with the built-in ones in it."""

from . import attention_residuals, hyper_connections, siamese_norm  # noqa: F401
from .connections import RESIDUALS as RESIDUALS

RESIDUALS.seal()
