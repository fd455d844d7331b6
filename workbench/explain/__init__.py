"""One page about a model or its files, and the notebook that made it."""
