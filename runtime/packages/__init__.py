"""Fetching, trusting and writing package folders."""
