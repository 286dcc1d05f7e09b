"""The engine, and the drivers that turn its results into records."""
