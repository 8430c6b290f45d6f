"""Run the scripts on a GPU or, without one, on CPU tensors that claim to be on cuda:0. Prints what they called.

    python tests/support/pretend_cuda.py "train_sft.py --model ..." "diagnose.py ..."

Pretending exercises the CUDA branches, CUDA's autocast and the check that tensors share a device. It cannot show that a
GPU kernel is right, compiles or fits: attention is a dense stand-in, and Triton is interpreted. Nor does it show speed,
memory, streams or NCCL. It relies on private parts of the pinned torch.
"""

import json
import os
import runpy
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).parent
if PRETENDS := os.environ.get("TRITON_INTERPRET") == "1":
    import absent_card  # noqa: F401

import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

from tpnll import parallel, ranks  # noqa: E402
from tpnll.kernels import fused_nll, shared_prefix  # noqa: E402

CUDA, CALLS = torch.device("cuda", 0), Counter()
COPIES, INDEXING = {"copy_", "_to_copy"}, {"index", "index_put", "index_put_", "_index_put_impl_"}


class OnCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        layout = real.shape, real.stride(), real.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=real.dtype, device=CUDA)
        tensor.real_tensor = real
        return tensor

    def tolist(self):
        return self.real_tensor.tolist()

    def __tensor_flatten__(self):  # so that `Module.to` swaps a weight for one of these
        return ["real_tensor"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return OnCuda(parts["real_tensor"])

    @classmethod
    def __torch_dispatch__(cls, op, _, args=(), kwargs=None):
        return compute(op, args, kwargs or {})


class MakingTensors(TorchDispatchMode):
    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        return compute(op, args, kwargs or {})


def unwrapped(value):
    return tree_map_only(OnCuda, lambda tensor: tensor.real_tensor, value)


def compute(op, args, kwargs):
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_cuda = any(isinstance(tensor, OnCuda) for tensor in inputs)
    name, target = op.overloadpacket.__name__, kwargs.get("device")
    may_mix = name in COPIES or (name in INDEXING and isinstance(args[0], OnCuda))
    if on_cuda and not may_mix and any(tensor.ndim and not isinstance(tensor, OnCuda) for tensor in inputs):
        raise RuntimeError(f"{op} got tensors on two devices")
    if target is not None:
        on_cuda = torch.device(target).type == "cuda"
        kwargs = kwargs | {"device": torch.device("cpu")} if on_cuda else kwargs
    result = op(*unwrapped(args), **unwrapped(kwargs))
    changed = {id(unwrapped(tensor)): tensor for tensor in inputs} if op._schema.is_mutable else {}
    return tree_map_only(torch.Tensor, lambda t: changed.get(id(t), OnCuda(t) if on_cuda else t), result)


def dense_attention(query, key, value, mask, scale):
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    return (query @ key.mT * (scale or query.shape[3] ** -0.5)).masked_fill(~mask, -torch.inf).softmax(-1) @ value


def flex(query, key, value, _, blocks, scale, __):
    assert query.dtype == key.dtype == value.dtype and blocks.seq_lengths == (query.shape[2], key.shape[2])
    queries, keys = (torch.arange(length, device=CUDA) for length in blocks.seq_lengths)
    return dense_attention(query, key, value, blocks.mask_mod(0, 0, queries[:, None], keys), scale)


def sdpa(query, key, value, attn_mask=None, scale=None, **_):
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    if attn_mask is None:
        attn_mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
    return dense_attention(query, key, value, attn_mask, scale)


def pretend():
    launch, save_file = fused_nll._launch, parallel.save_file
    for owner, name, stand_in in [
        (torch.cuda, "_lazy_init", lambda: None),
        (torch.cuda, "get_device_capability", lambda *_: (9, 0)),
        (torch.cuda, "get_device_properties", lambda *_: SimpleNamespace(shared_memory_per_block_optin=232_448)),
        (torch.cuda, "memory_reserved", lambda: 0),
        (torch.cuda, "memory_allocated", lambda: 0),
        (torch.cuda, "is_bf16_supported", lambda *_, **__: True),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "mem_get_info", lambda: (80e9, 80e9)),
        (torch.cuda, "max_memory_allocated", lambda: 0),
        (torch.cuda, "get_rng_state", lambda *_: torch.zeros(1)),
        (torch.cuda, "set_rng_state", lambda *_: None),
        (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        (torch.Tensor, "pin_memory", lambda tensor: tensor),
        (torch.nn.functional, "scaled_dot_product_attention", sdpa),
        (ranks, "device", lambda: CUDA),
        (shared_prefix, "_compiled_flex", lambda: flex),
        (shared_prefix, "causal_lower_right", lambda *_: None),
        (fused_nll, "_launch", lambda *args: launch(*unwrapped(args))),
        (parallel, "save_file", lambda state, path: save_file(unwrapped(state), path)),
    ]:
        setattr(owner, name, stand_in)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    MakingTensors().__enter__()


def count_calls(owner, name):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args: CALLS.update([name]) or function(*args))


if __name__ == "__main__":
    if PRETENDS:
        pretend()
    count_calls(fused_nll, "_launch")
    count_calls(shared_prefix, "_flex")
    for command in sys.argv[1:]:
        sys.argv = command.split()
        try:
            runpy.run_path(str(HERE.parent.parent / sys.argv[0]), run_name="__main__")
        except SystemExit as end:
            print(json.dumps({"exit": end.code or 0, **CALLS}))
        CALLS.clear()
