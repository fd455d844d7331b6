"""For each family, how its config and tensors map onto GGUF's names."""
