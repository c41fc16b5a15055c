"""Releases on disk: their files, checksums and publication."""
