"""A process that saves, for the tests that kill it. It forks a writer for each line of input, to import torch once."""

import atexit
import os
import resource
import signal
import sys

import torch

import ftrain
from ftrain import make_train_step, optim
from ftrain._checkpoint import container

STEP = make_train_step(lambda params, _: sum(leaf.sum() for leaf in params.values()), optim.sgd(1.0), jit=False)


def first_state():
    """After `n` steps every weight is `-n`."""
    return STEP.init({f"w{k}": torch.zeros(50_000) for k in range(6)})


def advanced(state):
    return STEP(state, None)[0]


def stop_before(owner, name, call):
    """At that call, say so, and wait to be killed or to be told to go on."""
    original, calls = getattr(owner, name), []

    def stopping(*args):
        calls.append(name)
        if len(calls) == call:
            print(os.getpid(), flush=True)
            signal.sigwait([signal.SIGUSR1])
        return original(*args)

    setattr(owner, name, stopping)


def work(state, task, argument, path):
    if task == "loop":
        checkpoints = ftrain.Checkpoints(os.path.dirname(path), keep=1)
        while True:
            state = advanced(state)
            ftrain.save(path, state)
            checkpoints.save(state)
            if state.step == 3:
                print(os.getpid(), flush=True)
    elif task == "limit":
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(argument), int(argument)))
    else:
        stop_before(container if task == "chunks" else os, task, int(argument))
    ftrain.save(path, state)


def serve():
    state = advanced(advanced(first_state()))
    for line in sys.stdin:
        task, argument, path = line.rstrip("\n").split(" ", 2)
        if task == "exit":
            atexit.register(ftrain.save, path, state)
            return
        if not (child := os.fork()):
            code = 0
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
                signal.alarm(120)  # so that none outlives a test that failed
                work(state, task, argument, path)
            except BaseException as error:
                code = getattr(error, "errno", None) or 255
            os._exit(code)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    serve()
