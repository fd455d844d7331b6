"""GGUF files. Internal: open one with `workbench.models.open_checkpoint`."""
