"""What a twin sees as its trainer and its logger: the real ones' facts, with no way to write."""

from typing import Any

from torchsure._lightning.packages import package_of


def ignore(*args: Any, **kwargs: Any) -> None:
    pass


class LoggerView:
    def __init__(self, logger: Any, dummy: Any) -> None:
        vars(self).update(_real=logger, experiment=dummy.experiment)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return ignore if callable(value) else value


class TrainerView:
    def __init__(self, trainer: Any, strategy: Any) -> None:
        """``strategy`` runs the module on one device, and counts none of the trainer's steps."""
        package = package_of(trainer)
        loggers = [LoggerView(logger, package.loggers.logger.DummyLogger()) for logger in trainer.loggers]
        vars(self).update(
            _real=trainer,
            model=trainer.lightning_module,
            strategy=strategy,
            callbacks=[],
            loggers=loggers,
            logger=loggers[0] if loggers else None,
            log_dir=trainer.log_dir,  # asking the trainer would wait for the other ranks
            profiler=package.profilers.PassThroughProfiler(),
            is_global_zero=False,
            save_checkpoint=ignore,
        )

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return dict(value) if name.endswith("_metrics") else value
