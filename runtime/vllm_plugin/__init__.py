"""Serving a package with vLLM, which runs the open layers on what the enclave computes.

This reaches into vLLM's internals, so a package is served only by the releases in `versions`.
"""
