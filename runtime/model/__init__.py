"""The classes with which a customer loads and runs a package."""
