"""Refusing changes to a loaded model that could not reach the enclave."""
