"""Finds out why a gradient does not flow, and what would make SAM silently wrong."""
