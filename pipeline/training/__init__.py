"""Training a stage: the epoch loop and what feeds it, or a head that is solved directly."""
