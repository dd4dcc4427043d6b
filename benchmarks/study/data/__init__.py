"""Readers of the public data sets, and the examples that the tasks draw from them."""
