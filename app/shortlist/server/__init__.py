"""The HTTP server: a supervisor, its workers, and the app that each of them serves."""
