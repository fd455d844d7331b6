"""One file for each method of the matrix lab."""
