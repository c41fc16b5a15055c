"""Top-K search by dot product."""
