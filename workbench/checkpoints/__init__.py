"""Tensors on disk, by name. Knows no forward pass and no encoder."""
