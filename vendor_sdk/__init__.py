"""Internal: the vendor's side, which sees plaintext weights and keys."""
