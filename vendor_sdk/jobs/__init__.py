"""What long jobs share: reports of progress, and running in several processes."""
