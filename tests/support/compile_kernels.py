"""Compile both kernels for a compute capability, with no GPU, and print what each build uses."""

import itertools
import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget

from tpnll.kernels.fused_nll import COLUMNS, TILES, _backward_kernel, _forward_kernel

SIZES = {"bf16": 2, "fp32": 4} if int(sys.argv[1]) >= 80 else {"fp32": 4}
TYPED = [(dtype, tile) for dtype, size in SIZES.items() for tile in TILES[size]]

for kernel, (dtype, (rows, depth, warps, stages)), plain in itertools.product(
    [_forward_kernel, _backward_kernel], TYPED, [True, False]
):
    options = {"num_warps": warps, "num_stages": stages}
    constants = {"ROWS": rows, "COLUMNS": COLUMNS, "DEPTH": depth, "WIDTH": 4096, "UPCAST": False}
    constants |= {"bias": None, "SOFTCAP": 0.0} if plain else {"SOFTCAP": 30.0}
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
    print(json.dumps({"kernel": kernel.__name__, "dtype": dtype, "tile": [rows, depth], "plain": plain} | found))
