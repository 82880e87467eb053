"""Writing a sealed shard, and proving that it computes what the model does."""
