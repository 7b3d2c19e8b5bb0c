"""The labelling app: a model that learns from stored features while a user labels."""
