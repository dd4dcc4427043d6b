"""What the tests share: problems, oracles that use none of the library, and comparisons."""
