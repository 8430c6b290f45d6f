from experiments import runs
from tpnll.cli import launch

launch(runs.main, runs.Settings, runs.__doc__)
