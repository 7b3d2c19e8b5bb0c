"""A run directory, its checkpoints, and the plan of a training request. Nothing here loads TensorFlow."""
