"""Reading the training set, and identifying its rows and measurements."""
