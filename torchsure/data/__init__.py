"""The training set as the twins need it: where the targets are, which row is which, and its probes."""
