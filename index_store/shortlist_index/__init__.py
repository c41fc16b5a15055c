"""The catalogue, vector search, and the store that releases live in."""
