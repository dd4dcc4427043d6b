"""The parts from which methods are made, and the named methods."""
