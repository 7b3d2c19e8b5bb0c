"""Lowering of saved layers to a graph of primitive operations, and its execution without Keras."""
