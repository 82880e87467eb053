"""Internal: the vendor's key store."""
