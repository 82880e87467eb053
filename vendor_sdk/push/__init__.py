"""Publishing a package to a Hugging Face hub."""
