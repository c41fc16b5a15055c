"""`make bench-quality`: recommendations on public logs, beside ALS."""
