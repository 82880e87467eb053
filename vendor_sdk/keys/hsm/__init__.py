"""A root key in a hardware security module, through PKCS #11."""
