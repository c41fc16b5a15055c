"""`make bench-live`: writes, and what they cost readers."""
