"""Running a saved model without Keras: prediction, cached features and out-of-distribution detection."""
