"""Event logs, and the models that are learned from them."""
