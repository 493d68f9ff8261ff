"""The one exception that torchsure defines."""


class UnsupportedSetupError(ValueError):
    """torchsure cannot give a right df for this run. The message names the cause and the remedy."""
