"""The model families: how the config and tensors of each map onto GGUF and onto the graph."""
