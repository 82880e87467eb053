"""Internal: licences, their ledger, and the release of content keys to enclaves."""
