"""The process that unseals and runs the bottom layers."""
