"""Internal: the only part of the enclave that uses torch and transformers."""
