"""Reading from a Hugging Face hub."""
