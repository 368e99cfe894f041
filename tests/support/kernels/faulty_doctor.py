"""Workers for `loramux doctor` with something wrong: python -m tests.support.kernels.faulty_doctor FAULT."""

import os
import signal
import sys

from loramux.app.doctor import worker


def wrong_activation():
    """The real checks, where the SiLU of every kernel is 1% too large."""
    import triton
    import triton.language as tl

    from loramux.kernels import activations

    globals()["tl"] = tl  # where the interpreter looks for it

    @triton.jit
    def activated(gate, up, ACTIVATION: tl.constexpr):
        return gate * tl.sigmoid(gate) * up * 1.01

    activations.activated = activated


def mishaps():
    """Checks that need no torch, of which each goes wrong in its own way."""
    spoiled = []

    def crash():
        print("Assertion failed in a compiler, with", os.environ["HF_TOKEN"], flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    def spoil():
        spoiled.append(True)
        raise RuntimeError("an illegal memory access") from ValueError("at redis://me:hunter2@there")

    def run_check(check):
        if spoiled:
            raise RuntimeError("the context is spoiled")
        check()

    faults = {"bad: differ": lambda: 1 / 0, "bad: crash": crash, "bad: spoil": spoil, "stuck": signal.pause}
    checks = faults | {f"good: {n}": lambda: None for n in range(8)}
    worker.load_checks, worker.run_check = lambda _: checks, run_check


def no_torch():
    sys.modules["torch"] = None


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    worker.main()
