"""Compiled loops: how they are made, dot products, and top-K selection."""
