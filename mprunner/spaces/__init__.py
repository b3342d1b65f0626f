"""A space as columns of arrays: the mapping, the rule for casting, and items of variable size."""
