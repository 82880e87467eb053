"""What a grant and a backup cost in a broker's home that has grown large."""
