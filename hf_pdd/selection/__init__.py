"""Choosing rows, in NumPy alone, so that it serves a plain PyTorch loop too."""
