"""Is SAM with an automatic radius worth adding to a tuned optimizer? Ten small tasks ask."""
