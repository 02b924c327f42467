"""The zoo. Importing it registers the models in timm."""

import importlib
import sys

if __name__ == "normzoo.models":
    from . import cait, convnext, dit, swap, vit  # noqa: F401
else:  # as `import models` in the checkout's root, which must not load the zoo a second time
    importlib.import_module("normzoo.models")
    _ZOO = {name: module for name, module in sys.modules.items() if f"{name}.".startswith("normzoo.models.")}
    sys.modules.update({__name__ + name.removeprefix("normzoo.models"): module for name, module in _ZOO.items()})
