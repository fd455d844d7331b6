"""Tables of results: those stored by benchmarks/, and any table formatted for a paper."""

import pandas as pd

from workbench.core.errors import check_choice
from workbench.core.files import bundled
from workbench.core.paper import PaperTable, table

__all__ = ["PaperTable", "load", "table"]


def load(name: str) -> pd.DataFrame:
    """The stored table `data/results/NAME.csv`."""
    stored = {path.stem: path for path in sorted(bundled("data", "results").glob("*.csv"))}
    check_choice("a stored result", name, stored)
    return pd.read_csv(stored[name])
