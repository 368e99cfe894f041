"""The packer process's entry point."""

from loramux.app.common.child_process import Parent
from loramux.app.common.messages import EngineSettings
from loramux.app.registry.packer.protocol import Job, JobResult

if __name__ == "__main__":
    api: Parent[Job, JobResult] = Parent(tuple[EngineSettings, str, int], Job)
    from loramux.app.registry.packer.worker import work  # seconds of imports, during which the API may end

    work(api)
