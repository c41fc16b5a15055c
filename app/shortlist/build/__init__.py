"""Building a release. Start with `build` in pipeline.py, which shows every step."""
