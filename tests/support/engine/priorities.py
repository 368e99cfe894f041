"""An engine whose requests interrupt each other."""

from msgspec.structs import replace

from loramux.app.common.priority import BACKGROUND
from tests.support.engine.harness import Harness


class Interrupting(Harness):
    """Each request of a run comes some steps after the one before, and has a sooner priority."""

    def run(self, requests=()):
        results = []
        for n, request in enumerate(requests):
            results.append(self.submit(replace(request, priority=-n if n else BACKGROUND)))
            for _ in range(5):
                self.step()
        super().run()
        return results
