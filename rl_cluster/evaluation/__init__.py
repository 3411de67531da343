"""Scoring frozen weights, and choosing the best of them."""
