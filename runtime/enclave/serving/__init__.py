"""Answering clients' calls, within the enclave's limits."""
