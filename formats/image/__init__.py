"""A measured VM image's description, and all that passes between its VM and the host."""
