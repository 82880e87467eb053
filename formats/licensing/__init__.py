"""A licence, and the messages by which an enclave gets a key under it."""
