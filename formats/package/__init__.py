"""The files of a package and of a saved fine-tune."""
