"""The audit as one HTML page, which runs no script and loads nothing."""
