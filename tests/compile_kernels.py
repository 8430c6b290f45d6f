"""Compile both kernels for a compute capability, with no GPU, and print what each build uses."""

import itertools
import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget

from tpnll.kernels.fused_nll import TILES, _backward_kernel, _forward_kernel

for kernel, (dtype, size), plain in itertools.product(
    [_forward_kernel, _backward_kernel], [("bf16", 2), ("fp32", 4)], [True, False]
):
    tile = dict(TILES[size])
    options = {name: tile.pop(name) for name in ("num_warps", "num_stages")}
    constants = (
        tile | {"WIDTH": 4096, "UPCAST": False} | ({"bias": None, "SOFTCAP": 0.0} if plain else {"SOFTCAP": 30.0})
    )
    types = dict.fromkeys(["hidden", "weight", "out"], f"*{dtype}") | {"targets": "*i64"}
    types |= dict.fromkeys(["n", "start", "stop"], "i32") | dict.fromkeys(["scale", "temperature"], "fp32")
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
    aligned = {
        (i,): [["tt.divisibility", 16]]
        for i, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") or name == "start" or (name == "stop" and plain)
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    build = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(build.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    found = {
        "registers": registers,
        "stack": stack,
        "shared": build.metadata.shared,
        "wgmma": "wgmma" in build.asm["ptx"],
    }
    print(json.dumps({"kernel": kernel.__name__, "dtype": dtype, "plain": plain} | found))
