"""The bytes on disk and on the wire. Nothing here imports torch."""
