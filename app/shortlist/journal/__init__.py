"""The journal: the log of writes. It is the only mutable store, and holds ids, never rows."""
