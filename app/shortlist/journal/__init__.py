"""What users write through the API. It is the only mutable store, and it holds ids, never rows."""
