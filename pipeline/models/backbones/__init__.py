"""One module for each family of backbones. They take `layers` as an argument, and import no Keras."""
