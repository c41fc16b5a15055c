"""`make bench-servers`: a `vector` request, beside real Redis and pgvector servers."""
