"""The stages of a request, from decode to encode. `pipeline` runs those between the two."""
