"""Keras models: backbones, heads, subgraphs and initial weights. Importing this package alone loads no Keras."""
