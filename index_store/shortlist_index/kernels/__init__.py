"""Loops compiled with numba: the compiler, its cache, dot products and top-K selection."""
