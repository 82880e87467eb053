"""Finding a vendor's plaintext model, and reading it in any layout."""
