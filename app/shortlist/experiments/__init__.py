"""A/B tests: who gets which variant, the log of that, and what came of it."""
