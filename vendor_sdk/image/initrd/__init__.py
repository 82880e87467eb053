"""The initrd: its files, their bytecode, the checks on them, and the archive."""
