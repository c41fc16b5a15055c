"""Reading and shaping event logs, item files and user files."""
