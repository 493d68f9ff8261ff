"""Running the user's code a second time without leaving a trace of it."""
