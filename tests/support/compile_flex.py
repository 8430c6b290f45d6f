"""Have Inductor write FlexAttention for a card that is not here, and print the shared memory that each head needs.

    python tests/support/compile_flex.py CAPABILITY SHARED_BYTES bfloat16:128 float32:64

The kernels are compiled as far as the allocation of that memory. This relies on private parts of the pinned torch.
"""

import json
import re
import runpy
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import absent_card  # noqa: F401
import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from tpnll.kernels import shared_prefix

CAPABILITY, SHARED = map(int, sys.argv[1:3])
CARD = SimpleNamespace(
    name="absent",
    major=CAPABILITY // 10,
    minor=CAPABILITY % 10,
    shared_memory_per_block_optin=SHARED,
    multi_processor_count=64,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=1024,
    max_threads_per_block=1024,
    warp_size=32,
    gcnArchName="",
    total_memory=16e9,
    L2_cache_size=4e6,
)
MODULES = []  # Inductor's source of the forward pass and of the backward pass


class FarEnough(Exception):
    pass


def stop(*figures):
    raise FarEnough(*figures)


def keep_source(graph):
    MODULES.append(graph.codegen()[0].value)
    graph.cache_key, graph.cache_path, graph.cache_linemap = "", "", []
    return SimpleNamespace(call=lambda _: stop(), key="", __file__="")


def pretend():
    for owner, stand_ins in {
        torch.cuda: {
            "_lazy_init": None,
            "_exchange_device": 0,
            "_maybe_exchange_device": 0,
            "current_device": 0,
            "is_bf16_supported": True,
            "get_device_capability": (CARD.major, CARD.minor),
            "get_device_properties": CARD,
        },
        CudaInterface: {"get_device_properties": CARD, "is_bf16_supported": True},
        CudaInterface.Worker: {"get_device_properties": CARD},
        torch.utils._triton: {"has_triton": True, "triton_hash_with_backend": ""},
        torch._inductor.scheduler: {"has_triton": True},
    }.items():
        for name, value in stand_ins.items():
            setattr(owner, name, lambda *_, value=value, **__: value)
    GraphLowering.compile_to_module = keep_source
    CUDABackend.make_ptx = lambda _, __, metadata, *___: stop(metadata["shared"])
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.force_disable_caches = True
    torch._inductor.config.pattern_matcher = False
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._C._set_only_lift_cpu_tensors(True)


def shared_memory(source):
    """What a kernel needs with one stage, to which Inductor falls back if more do not fit."""
    options = {}
    with (
        tempfile.NamedTemporaryFile("w", suffix=".py") as file,
        patch(
            "torch._inductor.runtime.triton_heuristics.template", lambda **given: options.update(given) or (lambda f: f)
        ),
    ):
        Path(file.name).write_text(source)
        kernel = runpy.run_path(file.name)[re.search(r"def (triton_tem\w+)", source)[1]]
    meta = options["triton_meta"]
    program = triton.compiler.ASTSource(kernel, meta["signature"], meta["constants"], meta["configs"][0])
    try:
        triton.compile(program, GPUTarget("cuda", CAPABILITY, 32), {"num_warps": options["num_warps"], "num_stages": 1})
    except FarEnough as end:
        return end.args[0]


def report(dtype, width):
    mask = shared_prefix.TokenTree([[1] * 900, [2] * 100]).block_mask(None, torch.device("cpu"))
    with FakeTensorMode(allow_non_fake_inputs=True):

        def on_card(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda:0")

        vars(mask).update({name: on_card(part) for name, part in vars(mask).items() if torch.is_tensor(part)})
        for captured in mask.mask_mod.__closure__:
            captured.cell_contents = on_card(captured.cell_contents)
        like = {"dtype": getattr(torch, dtype), "device": "cuda:0", "requires_grad": True}
        query, key, value = (torch.empty(1, heads, 1000, width, **like) for heads in (4, 2, 2))
    MODULES.clear()
    torch._dynamo.reset()
    with suppress(FarEnough):
        shared_prefix._flex(shared_prefix.Attention(0, 0.1, None, None), query, key, value, mask)
    kernels = re.findall(r"\.triton\('triton_tem\w+', '''(.*?)'''", "".join(MODULES), re.S)
    found = {"chosen": shared_prefix._uses_flex(query), "shared": [*map(shared_memory, kernels)]}
    print(json.dumps({"head": f"{dtype}:{width}"} | found), flush=True)


pretend()
for head in sys.argv[3:]:
    report(head.partition(":")[0], int(head.partition(":")[2]))
