"""The servers that Shortlist's is measured against."""
