"""Reaching an enclave and calling it. Nothing here imports torch."""
