"""The Debian packages and wheels that an image is made of: choosing, fetching and locking."""
