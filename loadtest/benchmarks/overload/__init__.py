"""`make bench-overload`: a server past its capacity."""
