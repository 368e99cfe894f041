"""`loramux doctor`: what this machine has, and whether each kernel is right on its card."""

from typing import Annotated, Literal

import typer

from loramux.app.cli.terminal import AsJson, plain, print_json, progress


def doctor(
    device: Annotated[
        Literal["auto", "cuda", "interpreter"],
        typer.Option(help="With cuda, having no GPU is a failure. interpreter runs the kernels on the CPU."),
    ] = "auto",
    flashinfer: Annotated[
        bool, typer.Option("--flashinfer", help="Check FlashInfer's kernels too. They take minutes to build, once.")
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(help="Run only the kernels' checks with this in their name. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the driver, the compilers, the limits on memory, and each kernel against its reference on this card.

    The report holds no secrets, and is meant for a bug report. Exits with 1 if a check fails.
    """
    from loramux.app.doctor import machine
    from loramux.app.doctor.report import KERNELS, Diagnosis, lines_of, make_report
    from loramux.app.doctor.runner import KernelChecks
    from loramux.app.doctor.worker import CheckSelection

    about_gpus, cards = machine.gpus(required=device == "cuda")
    found = [*machine.software(), *about_gpus, *machine.compilers(cards[0] if cards else None)]
    found += machine.limits(len(cards))
    interpret = device == "interpreter"
    if interpret or (cards and all(each.status != "failed" for each in about_gpus)):
        with progress() as bar:
            task = bar.add_task("Checking kernels", total=None)
            selection = CheckSelection(interpret, flashinfer, tuple(only or ()))
            found += KernelChecks(selection, lambda done, total: bar.update(task, completed=done, total=total)).run()
        if interpret:
            found.append(Diagnosis(KERNELS, "on a GPU", "skipped", "These ran in Triton's interpreter."))
        elif not flashinfer:
            found.append(Diagnosis(KERNELS, "FlashInfer", "skipped", "--flashinfer checks its attention."))
    else:
        found.append(Diagnosis(KERNELS, "all", "skipped", "There is no GPU that can run them."))
    report = make_report(found, gpu=bool(cards))
    if as_json:
        print_json(report)
    else:
        typer.echo("\n".join(map(plain, lines_of(report))))
    raise typer.Exit(not report.ok)
