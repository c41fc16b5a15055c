"""`make bench-ranker`: the ranker and exploration."""
