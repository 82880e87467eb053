"""The benchmarks on which an audit compares a replica with its victim."""
