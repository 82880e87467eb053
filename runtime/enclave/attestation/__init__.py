"""Getting evidence of where the enclave runs."""
