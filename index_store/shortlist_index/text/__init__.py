"""Text search: the words of a text, an inverted index of them, and what a query matches.

The index is our own because of filters: a query becomes a bitmap, which narrows the eligible items
as a filter does. With tantivy, every filter and write would need a second implementation. Filtering
its best 300 afterwards left 4% of pages short, and filtering all of its matches makes a Python
object of each. bm25s has no typos, unfinished words or writes.
"""
