"""The serializers and runtimes of a lowered graph: LiteRT, ONNX and TensorFlow."""
