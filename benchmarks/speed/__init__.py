"""semiopen's speed beside its peers'. docs/results/speed.md gives the method of each row."""
