"""Tables from the studies in benchmarks/, which take too long for a notebook."""

import pandas as pd

from workbench.core.errors import check_choice
from workbench.core.files import bundled


def load(name: str) -> pd.DataFrame:
    """The stored table `data/results/NAME.csv`."""
    stored = {path.stem: path for path in sorted(bundled("data", "results").glob("*.csv"))}
    check_choice("a stored result", name, stored)
    return pd.read_csv(stored[name])
