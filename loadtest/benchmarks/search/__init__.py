"""`make bench-search`: the search alone, beside its peers."""
