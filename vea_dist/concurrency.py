"""Thread pools that overlap reading, decoding and encoding with computation on the device."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched, chain, repeat, takewhile


def count_cores() -> int:
    """Return the number of logical CPUs that this process may use."""
    return os.process_cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Apply a function on a thread pool, buffering a bounded number of results.

    Args:
        function: A thread-safe function of one item.
        items: The inputs, which are consumed lazily.

    Returns:
        The results, in the order of `items`.
    """
    thread_count = min(max(count_cores(), 2), 8)
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=2 * thread_count)


def prefetch[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Produce each item on a background thread, one ahead of the caller, starting immediately.

    Args:
        items: An iterable that is slow to advance.

    Returns:
        The same items, in order.
    """
    pool, source = ThreadPoolExecutor(1), batched(items, 1)
    singletons = pool.map(lambda _: next(source, ()), repeat(None), buffersize=1)

    def iter_items() -> Iterator[Item]:
        try:
            yield from chain.from_iterable(takewhile(bool, singletons))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    return iter_items()


class ByteBudget:
    """Limits the memory that concurrent threads reserve. A larger reservation runs alone."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._reserved_bytes = max_bytes, 0
        self._condition = threading.Condition()

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        """Wait until `byte_count` bytes are free, and hold them for the block."""
        byte_count = min(byte_count, self._max_bytes)
        with self._condition:
            self._condition.wait_for(lambda: self._reserved_bytes + byte_count <= self._max_bytes)
            self._reserved_bytes += byte_count
        try:
            yield
        finally:
            with self._condition:
                self._reserved_bytes -= byte_count
                self._condition.notify_all()
