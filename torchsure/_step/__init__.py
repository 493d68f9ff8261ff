"""Finding the target, the prediction and the loss in the user's own step."""
