"""Studies: spectra, sweeps, what-ifs and error budgets."""
