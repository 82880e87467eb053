"""The vendor's key store."""
