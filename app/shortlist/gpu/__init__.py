"""Serving from a GPU, which one process owns on behalf of all the workers."""
