"""Training a stage by gradient descent, in TensorFlow."""
