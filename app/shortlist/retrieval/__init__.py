"""The path of a request: decode, tower, sources, blend, fill, encode."""
