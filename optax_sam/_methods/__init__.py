"""The named methods, and the blocks from which they are built."""
