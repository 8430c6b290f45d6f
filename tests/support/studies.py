"""The studies' jobs, in this process."""

import importlib

from tpnll.cli import parse


def in_process(python, dash_m, module, *flags):
    script = importlib.import_module(module)
    assert not script.main(parse(script.Settings, None, [*map(str, flags)]))
