"""The ranker and exploration: what is learned from impressions and their clicks."""
