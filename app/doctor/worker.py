"""A process that runs the kernels' checks, one at a time as it is told, so that a crash ends no more than one."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping

from msgspec import Struct

from loramux.app.common.child_process import Parent
from loramux.app.common.startup import CannotStart

LOCKED_BYTES = 256 << 20


class CheckSelection(Struct, frozen=True):
    """Which checks to run, and where."""

    interpret: bool = False  # in Triton's interpreter, and not on the GPU
    flashinfer: bool = False
    only: tuple[str, ...] = ()  # those whose names have one of these


class CheckResult(Struct, frozen=True):
    """The answer to a check's name, or why the process cannot start."""

    fault: str | None
    usable: bool  # after an illegal access, CUDA fails every later call of the process


def load_checks(selection: CheckSelection) -> Mapping[str, Callable[[], None]]:
    import torch

    if not selection.interpret and not torch.cuda.is_available():
        raise CannotStart(f"torch {torch.__version__} sees no GPU. The `cuda` extra brings one that does.")
    from loramux.app.doctor.checks.catalog import CHECKS, FLASHINFER_CHECKS

    if selection.interpret:
        warnings.simplefilter("ignore")  # numpy's, about the NaN that the checks plant
        return CHECKS
    return (FLASHINFER_CHECKS if selection.flashinfer else {}) | CHECKS | {"locked memory: 256 MiB": check_page_lock}


def check_page_lock() -> None:
    import torch

    from loramux.app.common.host_arena import create_arena
    from loramux.app.engine.runner.host_memory import open_host, page_lock

    page_lock(host := open_host(create_arena(LOCKED_BYTES)))
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def run_check(check: Callable[[], None]) -> None:
    """It returns once the device has finished, so that an error there is this check's."""
    import torch

    torch.manual_seed(0)
    check()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def fault_of(check: Callable[[], None]) -> str | None:
    try:
        run_check(check)
    except Exception as error:
        traceback.print_exc()
        return explained(error)
    return None


def explained(error: BaseException) -> str:
    """With its causes, as Triton wraps a compiler's error in several."""
    text = str(error) if isinstance(error, AssertionError | CannotStart) else f"{type(error).__name__}: {error}"
    return f"{text.strip()}\n{explained(error.__cause__)}" if error.__cause__ else text.strip()


def main() -> None:
    doctor: Parent[str, list[str] | CheckResult] = Parent(CheckSelection, str)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # compilers print, and the report must stay whole
    try:
        checks, wanted = load_checks(doctor.arguments), [each.casefold() for each in doctor.arguments.only or [""]]
    except Exception as error:
        doctor.exit(CheckResult(explained(error), usable=False))
    doctor.send([name for name in checks if any(each in name.casefold() for each in wanted)])
    while True:
        fault = fault_of(checks[doctor.receive()])
        doctor.send(CheckResult(fault, usable=fault is None or fault_of(lambda: None) is None))


if __name__ == "__main__":
    main()
