"""Turning files into a release."""
