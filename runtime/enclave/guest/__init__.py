"""What runs inside a measured image, from the first process to the enclave."""
