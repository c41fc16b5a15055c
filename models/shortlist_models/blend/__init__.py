"""The blend: a small model that gives each candidate one score, and its fitting."""
