"""Joining a stock model's forward pass to the enclave."""
