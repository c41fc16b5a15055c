"""Ids, attributes, and the filters that decide which items are eligible for a request."""
