"""`pack`, `rekey` and `sign`, the commands that write a package."""
