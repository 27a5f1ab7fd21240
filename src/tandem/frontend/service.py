"""A model whose engine runs in a worker process: what `AsyncLLM` and the server are built on."""

import logging

from tandem.frontend.prepare import Preparer
from tandem.frontend.profile import ModelProfile
from tandem.frontend.settings import FrontOptions
from tandem.options import EngineOptions
from tandem.placement.dispatcher import Dispatcher
from tandem.placement.process import WorkerProcess
from tandem.placement.protocol import Start


class Service:
    """Starts the worker at once, so that the caller can do other things before `wait`."""

    dispatcher: Dispatcher
    preparer: Preparer

    def __init__(self, engine: EngineOptions, front: FrontOptions, trace: bool = False) -> None:
        self._process = WorkerProcess()  # It imports while the tokenizer loads.
        try:
            self.model = model = ModelProfile(engine, front)
        except BaseException:
            self._process.close()
            raise
        level = logging.getLogger("tandem").getEffectiveLevel()
        self._start = Start(
            engine, front.tokenizer, model.tokenizer_size, model.eos_token_ids, trace, level
        )
        self._process.channel.send(self._start)

    def wait(self) -> None:
        """Blocks until the engine is ready."""
        try:
            self.dispatcher = Dispatcher(self._process, self._start)
        except BaseException:
            self._process.close()
            raise
        self.preparer = Preparer(self.model, self.dispatcher.info)

    def close(self) -> None:
        if hasattr(self, "dispatcher"):
            self.dispatcher.close()
        self._process.close()
