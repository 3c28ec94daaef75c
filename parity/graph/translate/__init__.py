"""Other runtimes' files as ONNX graphs with Q/DQ, so that pairing, replay and blame serve them too.

A translation is written as PyTorch's exporter would write it: channels first, a bias and padding inside the
convolution, SiLU as a Sigmoid and a Mul. It only describes the file. The tensors that are judged come from the runtime.
"""
