"""ONNX graphs: export, precision conversion, quantisation, pairing and replay."""
