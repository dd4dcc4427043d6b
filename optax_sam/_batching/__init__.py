"""Everything that splits a batch: groups, microbatches, devices, and their random keys."""
