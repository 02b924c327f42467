"""Keeps a model right in transformers, which neither calls `load_state_dict` nor leaves initial weights alone.

It marks each tensor that it has loaded and each module that it has visited, and initialises unmarked tensors by its own
rules. A tensor that it has no rule for, such as a gate, keeps whatever was in its memory.
"""

from typing import TYPE_CHECKING, Any

from torch import nn

from .stamp import STAMP_KEY, WeightsMismatchError, summarize

if TYPE_CHECKING:
    from .base import ZooModel

_MARK = "_is_hf_initialized"
_REMEDY = (
    "Load the weights with timm.create_model, which renames the twin's keys and takes transfer=True, and give "
    "transformers that model's state dict."
)


def keep_initial_values(model: nn.Module) -> None:
    """Marks every tensor, or a new model would lose DeepNorm's scales, Fixup's zeros and the like."""
    for tensor in (*model.parameters(), *model.buffers()):
        setattr(tensor, _MARK, True)


def finish_loading(model: "ZooModel") -> None:
    """Raises unless transformers has loaded a whole, stamped backbone. Initialises a head that it has not loaded."""
    is_being_visited = all(map(_is_marked, model.children())) and not _is_marked(model)
    tensors = {key: value for key, value in model.state_dict(keep_vars=True).items() if key != STAMP_KEY}
    if not is_being_visited or not any(map(_is_marked, tensors.values())):
        return  # timm is calling, or this is no load
    if not model.has_compared_stamp:
        raise WeightsMismatchError(
            f"transformers loaded weights without a stamp, so their design is unknown. {_REMEDY}"
        )
    head = {id(parameter) for parameter in model.get_classifier().parameters()}
    unfilled = [key for key, tensor in tensors.items() if key in model.built_keys and not _is_marked(tensor)]
    if backbone := [key for key in unfilled if id(tensors[key]) not in head]:
        raise WeightsMismatchError(f"transformers found no fitting weights for {summarize(backbone, 6)}. {_REMEDY}")
    if unfilled:
        model.reset_classifier(model.num_classes)


def _is_marked(tensor_or_module: Any) -> bool:
    return getattr(tensor_or_module, _MARK, False)
