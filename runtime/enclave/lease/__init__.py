"""Getting the content key from the vendor, and keeping to its lease."""
