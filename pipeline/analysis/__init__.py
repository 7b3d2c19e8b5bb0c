"""Analysis of a trained model: scoring, label issues, active learning, comparison and explanation."""
