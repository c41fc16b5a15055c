"""`make bench`: each feature through each interface."""
