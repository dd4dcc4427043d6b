"""Checks the library on the device at hand, and then times it there."""
