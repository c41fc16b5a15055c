"""Shortlist: low-latency candidate retrieval."""
