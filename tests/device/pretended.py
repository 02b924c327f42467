"""A second device that computes on the CPU. It refuses what CUDA would, and lists what would make the host wait.

Importing this registers a backend for the rest of the process, which is why these tests have a process to themselves.
It says nothing of CUDA's kernels, autocast or NCCL.
"""

import contextlib
import traceback
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from normzoo.training.setup import hardware


class _Backend(backend_registration._DummyBackendModule):
    """Its random numbers are the CPU's, so that a run on it can be compared with one there."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def manual_seed(self, seed):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def device(self, device):
        return contextlib.nullcontext()


backend_registration._setup_privateuseone_for_python_backend("pretended", _Backend())
DEVICE, aten = torch.device("pretended", 0), torch.ops.aten
waits = []  # each as "kind at file:line"

_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
_READING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def _wait(kind):
    own = [frame for frame in traceback.extract_stack() if "normzoo" in Path(frame.filename).parts[-4:]]
    waits.append(f"{kind} at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else kind)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, local):
        layout = (local.shape, local.stride(), local.storage_offset())
        remote = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=local.dtype, device=DEVICE)
        remote.local = local
        return remote

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.local.untyped_storage()

    def __repr__(self):
        return f"Remote({self.local})"

    def __reduce_ex__(self, protocol):
        return self.local.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = Remote(self.local.clone())
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy


def _check(operator, args, kwargs, remote, on_host, stays):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator} was given a CPU generator")
    if operator is aten.copy_.default:
        if on_host and (args[0] is on_host[0] or not any(args[2:])):
            _wait("copy")
    elif operator is aten._to_copy.default:
        if not stays or not (remote or kwargs.get("non_blocking")):
            _wait("upload" if stays else "read")
    elif operator in _INDEXING:
        if not isinstance(args[0], Remote):
            raise RuntimeError("a CPU tensor was indexed by one on the device")
        if any(index is not None and (index.dtype == torch.bool or not isinstance(index, Remote)) for index in args[1]):
            _wait("index")
    elif remote and any(tensor.ndim for tensor in on_host):
        raise RuntimeError(f"{operator} was given tensors on two devices")
    elif any(tag in _READING for tag in operator.tags):
        _wait("read")


def _dispatch(operator, args, kwargs):
    leaves, tree = tree_flatten((args, kwargs))
    remote = {id(leaf.local): leaf for leaf in leaves if isinstance(leaf, Remote)}
    target = kwargs.get("device")
    stays = bool(remote) if target is None else target.type == DEVICE.type
    if not (remote or stays):
        return operator(*args, **kwargs)
    on_host = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not isinstance(leaf, Remote)]
    _check(operator, args, kwargs, remote, on_host, stays)
    given = remote | {id(tensor): tensor for tensor in on_host} if operator._schema.is_mutable else {}
    args, kwargs = tree.unflatten([leaf.local if isinstance(leaf, Remote) else leaf for leaf in leaves])
    result = operator(*args, **kwargs | ({"device": torch.device("cpu")} if stays and target is not None else {}))

    def placed(value):
        if not stays or not isinstance(value, torch.Tensor):
            return value
        return given[id(value)] if id(value) in given else Remote(value)

    return tree_map(placed, result)


class _Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


@contextlib.contextmanager
def pretending():
    """Has normzoo choose this device. Yields the list of waits, which grows as they happen."""
    waits.clear()
    with pytest.MonkeyPatch.context() as patch, _Dispatching(), torch.autograd.set_multithreading_enabled(False):
        patch.setenv("ACCELERATE_TORCH_DEVICE", str(DEVICE))
        patch.setattr(hardware, "device_type", lambda: DEVICE.type)
        torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor(..., device=...)` would bypass the dispatch
        try:
            yield waits
        finally:
            torch._C._set_only_lift_cpu_tensors(False)
