"""The enclave's runtime as one reproducible file, for a vendor to measure."""
