"""Issuing, renewing and revoking licences, and moving them to a broker."""
