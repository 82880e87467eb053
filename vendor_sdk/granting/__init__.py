"""Deciding an enclave's request for a key, however it arrived."""
