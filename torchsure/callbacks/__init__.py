"""The Lightning callbacks, and what they show."""
