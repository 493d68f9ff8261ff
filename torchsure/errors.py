"""The one exception that torchsure defines."""


class UnsupportedSetupError(ValueError):
    """torchsure cannot give a right df for this run. The message names the cause and the remedy."""


def changed_outside_step(what: str) -> UnsupportedSetupError:
    return UnsupportedSetupError(
        f"Something other than the optimiser and the module's training hooks changed {what}, as pruning, "
        "weight averaging or a callback that edits weights would. The twins cannot follow that, so df would "
        "be wrong. Remove it, or move a constraint into the module's on_train_batch_end or, in a plain loop, "
        "into optimizer.register_step_post_hook."
    )
