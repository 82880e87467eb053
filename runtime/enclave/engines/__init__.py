"""Computing the sealed layers, with onnxruntime or with torch."""

import os

# Unless it finds this as it is imported, onnxruntime keeps a device id and reports to its maker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
