"""The built-in demo: a generated shop, and a release trained on it."""
