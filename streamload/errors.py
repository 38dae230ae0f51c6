"""The errors that streamload raises about data, stores, states and ranks."""


class StreamloadError(Exception):
    """The base of every error that is not a wrong argument or a user's own exception."""


class ShardError(StreamloadError):
    """A shard is damaged, cut short or past a limit. `on_error="skip"` passes over these."""


class FieldError(StreamloadError):
    """A field is unknown, or its values do not fit the batch they are meant for."""


class StorageError(StreamloadError):
    """A store refused a request, kept failing, or changed an object while it was read."""


class NotFoundError(StorageError, FileNotFoundError):
    """No shard has this name, or none matches this pattern."""


class DeniedError(StorageError):
    """The store answered 401 or 403."""


class StateError(StreamloadError, ValueError):
    """A state cannot be taken from this loader, or does not belong to it."""


class ReplayError(StateError):
    """The pool that a saved position stands in came out differently when it was read again."""

    def __str__(self) -> str:
        return (
            "the state's pool cannot be made again: the data has changed, or a function, an order= or a sampler is "
            "not repeatable, so going on would lose or repeat samples. Draw random numbers in map(random=True). If you "
            "set a sampler's epoch, set the same again. If the change is meant, load the state with strict=False. Or "
            "give up the rest of this epoch with "
            "loader.set_epoch(loader.epoch + 1)"
        )


class RankError(StreamloadError):
    """The ranks cannot be kept in step."""


class WorkerError(StreamloadError):
    """A worker process died."""


class LoaderTimeoutError(StreamloadError, TimeoutError):
    """No batch came within the loader's `timeout`."""
