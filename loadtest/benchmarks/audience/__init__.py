"""`make bench-audience`: how many later buyers an audience holds, and what one costs."""
