"""The zoo. Importing it registers the models in timm."""

from . import cait, convnext, dit, vit  # noqa: F401
