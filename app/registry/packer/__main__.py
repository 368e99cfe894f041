"""The packer process's entry point."""

from contextlib import suppress

from loramux.app.common.child_process import Parent
from loramux.app.common.first_config import read_first_config
from loramux.app.common.messages import EngineSettings
from loramux.app.common.startup import gc_paused
from loramux.app.registry.packer.protocol import Job, JobResult
from loramux.base_model.config import ModelRejected


def main() -> None:
    api: Parent[Job, JobResult] = Parent(tuple[EngineSettings, str, int], Job)
    settings, base_name, arena_fd = api.arguments
    with suppress(ModelRejected):  # the engine reports it
        with gc_paused():
            read_first_config(settings, images=True)  # an adapter's tower is checked even where none runs
            from loramux.app.registry.packer.worker import JobRunner

        JobRunner(settings, base_name, arena_fd).serve(api)


if __name__ == "__main__":
    main()
