"""What a mark costs, what it survives, and what removes it. `python -m benchmarks.marking`."""
