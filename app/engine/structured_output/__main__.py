"""The grammar process's entry point."""

from loramux.app.common.child_process import Parent
from loramux.app.engine.structured_output.protocol import Answer, Orders
from loramux.app.engine.structured_output.worker import GrammarWorker

if __name__ == "__main__":
    engine: Parent[Orders, Answer] = Parent(None, Orders)
    worker = GrammarWorker(engine.send)
    while True:
        worker.take(engine.receive())
