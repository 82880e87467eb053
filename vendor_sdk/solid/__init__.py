"""Choosing how many bottom layers to seal."""
