"""The backbone registry, layer names and the model file. Only the `keras` subpackage imports Keras."""
