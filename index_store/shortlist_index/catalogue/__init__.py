"""Ids, attributes, and which items a request may be given."""
