"""Marking each customer's copy of a package, and tracing leaked weights to it."""
