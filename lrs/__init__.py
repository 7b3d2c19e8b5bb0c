"""Learning-rate schedules, their callbacks and the finder, for any compiled Keras 3 model."""
