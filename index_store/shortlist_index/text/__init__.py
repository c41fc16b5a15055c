"""Text search: the words of a text, an inverted index of them, and what a query matches."""
