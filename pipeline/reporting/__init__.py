"""Terminal text, plots and HTML pages."""
