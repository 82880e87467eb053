"""Running a checkpoint with one part of it in memory at a time."""
