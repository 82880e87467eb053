"""The customer's side. Kept free of imports, since the enclave loads it too."""
