"""The packer process's entry point."""

from contextlib import suppress
from pathlib import Path

from loramux.app.common.child_process import Parent
from loramux.app.common.messages import EngineSettings
from loramux.app.common.startup import gc_paused, torch_kept_out
from loramux.app.registry.packer.protocol import Job, JobResult
from loramux.base_model.config import ModelRejected
from loramux.base_model.loader.hf_config import read_config


def main() -> None:
    api: Parent[Job, JobResult] = Parent(tuple[EngineSettings, str, int], Job)
    settings, base_name, arena_fd = api.arguments
    with suppress(ModelRejected):  # the engine reports it
        with gc_paused():
            with torch_kept_out():
                read_config(Path(settings.model_folder))
            from loramux.app.registry.packer.worker import JobRunner

        JobRunner(settings, base_name, arena_fd).serve(api)


if __name__ == "__main__":
    main()
