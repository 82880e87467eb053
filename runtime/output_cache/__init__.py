"""Keeping the enclave's outputs from one epoch to the next."""
