"""Exporting the sealed layers as an ONNX graph, and proving that it computes what they do."""
