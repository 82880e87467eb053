"""The vendor's side, which sees plaintext weights and keys."""
