"""The state that requests read: a release, with the later writes applied on top of it."""
