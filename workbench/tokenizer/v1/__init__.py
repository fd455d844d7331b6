"""Capsule version 1. Stored files depend on every constant here: a better coder is a version 2."""
