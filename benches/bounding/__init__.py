"""Lower bounds on the time of a plan's kernels. docs/bounds.md has the method."""
