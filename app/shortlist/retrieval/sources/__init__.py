"""Candidate sources: their protocol, the built-in ones, users' own, and the registry of them."""
