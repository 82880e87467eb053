"""Adapters and fine-tunes: checking, saving, publishing and resealing them."""
