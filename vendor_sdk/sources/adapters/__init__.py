"""A LoRA adapter as a source: merged into its base, a tensor at a time."""
