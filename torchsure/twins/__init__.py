"""Copies of the user's model that train beside it on perturbed targets."""
