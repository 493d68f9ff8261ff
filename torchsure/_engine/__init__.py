"""Training twins in lockstep with a model, and reading them. Nothing here knows Lightning."""
