"""Reading, validating, splitting, decoding and augmenting image datasets. Nothing here imports Keras."""
