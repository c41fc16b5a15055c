"""The request path: one module for each stage of the cascade. `pipeline.py` runs them in order."""
