"""What is counted from a log: item-to-item neighbours, popularity and trends."""
