"""What requests read: a release, and all that is derived from it."""
