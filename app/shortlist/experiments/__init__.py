"""A/B tests: the assignment of variants, the log of exposures, and the reports."""
