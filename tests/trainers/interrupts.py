import signal

from ftrain import TrainStep


def interrupt_after_each_step(monkeypatch):
    """A Ctrl-C arrives after a step has returned, and before its caller has kept the result."""
    call = TrainStep.__call__

    def interrupted(*args, **kwargs):
        result = call(*args, **kwargs)
        signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(TrainStep, "__call__", interrupted)
