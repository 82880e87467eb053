"""What a client and an enclave say to each other."""
