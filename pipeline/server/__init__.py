"""HTTP over the services and inference."""
