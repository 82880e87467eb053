"""What `python -m semiopen.serve` adds to the server of transformers."""
