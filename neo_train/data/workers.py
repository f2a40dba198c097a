"""Processes that cannot hang their parent: one that dies or gets stuck is replaced, and says where it was."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from neo_train.errors import BadSample, Outage, UserError

T = TypeVar("T")
NOWHERE = -1

# Forking the parent would copy its threads' locks and its CUDA state. The server imports once for all workers.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["neo_train.data.loader", "neo_train.data.prepare"])
_position = ctypes.c_int64(NOWHERE)  # in a worker: shared memory that says which sample it is at
_fatal: dict[int, str] = {}  # in a worker: the positions that its current task must not enter, and why


class _WorkerLost(Exception):
    def __init__(self, how: str, position: int) -> None:
        super().__init__(how)
        self.position = position


@contextmanager
def guarded(position: int) -> Iterator[None]:
    """Put around each sample that a task decodes. One that has twice killed or stalled a worker is refused."""
    if position in _fatal:
        raise BadSample(f"decoding it {_fatal[position]}, twice")
    _position.value = position
    try:
        yield
    finally:
        _position.value = NOWHERE


def start_server() -> None:
    """Called before importing torch, it lets the workers' imports, which take seconds, run beside this process's."""
    resource_tracker.ensure_running()  # first, since starting it unblocks signals
    # Slurm and Ctrl-C signal the whole process group. The parent decides when to stop, and may need one more step.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    try:
        forkserver.ensure_running()  # it inherits the mask, and hands it down
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool(Generic[T]):
    """Calls one function in worker processes. With no workers, it is called in a thread of this process."""

    def __init__(self, function: Callable[..., T], workers: int, timeout_s: float = float("inf")) -> None:
        self.function, self.timeout_s, self.size = function, timeout_s, max(1, workers)
        self._workers = [_Worker(function) for _ in range(workers)]
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(self.size)

    def call(self, *arguments: Any) -> T:
        """Wait for the result. A lost worker's task runs again, since the cause may have lain outside it."""
        if not self._workers:
            return self.function(*arguments)
        worker = self._idle.get()
        losses: Counter[int] = Counter()
        fatal: dict[int, str] = {}
        try:
            while losses[NOWHERE] < 3:
                try:
                    return worker.call(arguments, fatal, self.timeout_s)
                except _WorkerLost as lost:
                    losses[lost.position] += 1
                    if losses[lost.position] == 2:
                        fatal[lost.position] = str(lost)
            raise Outage("The worker processes keep dying. Check the host's memory and the size of /dev/shm.")
        finally:
            self._idle.put(worker)

    def submit(self, *arguments: Any, then: Callable[[T], T] = lambda result: result) -> Future[T]:
        """Call in the background. `then` runs on the result in this process, also in the background."""
        return self._threads.submit(lambda: then(self.call(*arguments)))

    def map(self, arguments: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """Results in order, reading only a little ahead in `arguments`."""
        pending: deque[Future] = deque()
        for each in arguments:
            pending.append(self.submit(*each))
            if len(pending) > self.size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def __enter__(self) -> "Pool[T]":
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.is_closed = True
        self._threads.shutdown()
        for worker in self._workers:
            worker.stop()


class _Worker:
    def __init__(self, function: Callable) -> None:
        self.function = function
        self.position = _context.RawValue("q", NOWHERE)
        self.process: Any = None
        self.is_closed = False

    def call(self, arguments: tuple[Any, ...], fatal: dict[int, str], timeout_s: float) -> Any:
        self.position.value = position = NOWHERE
        since = time.monotonic()
        if self.is_closed:
            raise CancelledError
        try:
            if self.process is None:
                self._start()
            self.connection.send((arguments, fatal))
            while not self.connection.poll(0.1):
                if self.position.value != position:
                    position, since = self.position.value, time.monotonic()
                if self.is_closed or (position != NOWHERE and time.monotonic() - since > timeout_s):
                    self.stop()
                    raise _WorkerLost(f"took more than {timeout_s:g} s", position)
            succeeded, result = self.connection.recv()
        except (EOFError, OSError):
            self.stop()
            raise _WorkerLost("killed its worker", self.position.value) from None
        if not succeeded:
            raise result
        return result

    def stop(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            process.join()

    def _start(self) -> None:
        start_server()
        self.connection, theirs = _context.Pipe()
        process = _context.Process(target=_serve, args=(self.function, theirs, self.position), daemon=True)
        with theirs:
            process.start()
        self.process = process


def _serve(function: Callable, connection: Connection, position: Any) -> None:
    global _position, _fatal
    _position = position
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with suppress(EOFError, ConnectionError):  # the parent is gone
        while True:
            arguments, _fatal = connection.recv()
            try:
                connection.send((True, function(*arguments)))
            except (UserError, OSError) as error:
                connection.send((False, error))
            except Exception:
                connection.send((False, RuntimeError(f"in a worker:\n{traceback.format_exc()}")))
