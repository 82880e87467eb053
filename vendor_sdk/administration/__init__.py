"""Carrying keys and licences from a builder to its brokers, and usage back."""
