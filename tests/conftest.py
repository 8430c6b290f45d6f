import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import ROOT

# For the helpers that run as programs.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from threads, and tests run side by side
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# These hold fixtures.
pytest_plugins = [f"support.{name}" for name in ("chats", "endpoints", "gates", "reading", "training")]


@pytest.fixture(scope="session")
def data():
    """The folder of real games, products and trajectories."""
    folder = Path(os.environ.get("TPNLL_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no public test data at {folder}; set TPNLL_TEST_DATA")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TPNLL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
