"""Where the benchmarks put their tables."""

import pandas as pd

from workbench.display import write_csv
from workbench.files import bundled


def save(table: pd.DataFrame, name: str) -> None:
    print(table.drop(columns="protocol", errors="ignore").to_string(index=False))
    write_csv(table, bundled("data", "results", f"{name}.csv"))
