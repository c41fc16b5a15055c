"""Generative retrieval: semantic ids, their tree, and the model that decodes them."""
