"""Writing and checking the files of a package that hold no weights."""
