"""Reads bytes through a store the way a pass does: on uvloop, with the blocking calls in threads."""

import asyncio
import random
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import anyio

from streamload.storage.store import Store


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def entries(store, path):
    return [entry for listing in store.list(path) for entry in listing.entries]


def run(function):
    return anyio.run(function, backend_options={"use_uvloop": True})


async def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as executor:
        return await asyncio.wrap_future(executor.submit(function, *arguments))


def with_files(store, path, use):
    """What `use` makes of each file of the path, in one pass."""
    found = entries(store, path)

    async def main():
        async with store.connect() as session:
            return [await in_thread(use, await session.open(entry)) for entry in found]

    return run(main)


def streamed(file):
    return b"".join(file.stream())


def contents(path, cache=None, **options):
    return with_files(Store(options, cache), path, streamed)


def told(error, caplog):
    """Everything that a user could see of a failure."""
    chain = []
    while error:
        chain += [repr(error), *traceback.format_exception(error)]
        error = error.__cause__ or error.__context__
    return "".join(chain) + caplog.text


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
