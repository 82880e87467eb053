"""The ways in which an enclave is started."""
