"""Import this before torch, whose CPU build then accepts tensors that claim to be on CUDA."""

import ctypes
import importlib.util
import subprocess
import tempfile
from pathlib import Path

home = Path(importlib.util.find_spec("torch").origin).parent
with tempfile.TemporaryDirectory() as folder:
    flags = f"-std=c++20 -shared -fPIC -I{home}/include -L{home}/lib -lc10 -ltorch_cpu -Wl,-rpath,{home}/lib"
    subprocess.run(["g++", Path(__file__).with_suffix(".cpp"), *flags.split(), "-o", f"{folder}/device.so"], check=True)
    ctypes.CDLL(f"{folder}/device.so")
