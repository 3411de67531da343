"""A trained policy, in Python and as an ONNX graph."""
