"""What huggingface_hub has downloaded of a repository. Under `HF_HUB_OFFLINE` it stands in for the Hub."""

import os
from contextlib import suppress
from functools import cached_property

from streamload.errors import NotFoundError, StorageError
from streamload.stats import log
from streamload.storage import local


class Snapshot:
    """One revision in huggingface_hub's cache.

    It lists the files that the Hub has, and not those that are here, so that a partial download is not taken for all.
    """

    def __init__(self, url: str, kind: str, name: str, revision: str) -> None:
        self._url = url
        self.remedy = (
            "HF_HUB_OFFLINE is set, so only huggingface_hub's downloads are read. Unset it, or first run this "
            f"online: hf download {name} --repo-type {kind} --revision {revision}"
        )
        try:
            import huggingface_hub as hub

            # Asking for no file gives the folder of a partial download too, such as that of one split.
            self._folder = hub.snapshot_download(
                name, repo_type=kind, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except ImportError as error:
            raise ImportError("under HF_HUB_OFFLINE, hf:// URLs need pip install 'streamload[hf]'") from error
        except FileNotFoundError:
            raise StorageError(f"{url} was not downloaded to the Hub's cache; {self.remedy}") from None
        self._on_hub: dict[str, int | None] | None = None
        # Older releases of the library keep no listing, and neither does a download of single files.
        if hasattr(hub, "get_cached_repo_tree"):
            from huggingface_hub.errors import CachedRepoTreeNotFoundError

            with suppress(CachedRepoTreeNotFoundError):
                tree = hub.get_cached_repo_tree(name, repo_type=kind, revision=os.path.basename(self._folder))
                self._on_hub = {file.path: file.size for file in tree}

    @cached_property
    def _sizes(self) -> dict[str, int | None]:
        if self._on_hub is not None:
            return self._on_hub
        start = len(os.path.join(self._folder, ""))
        return {each.name[start:].replace(os.sep, "/"): each.size for each in local.walk(self._folder)}

    @cached_property
    def listing(self) -> dict[str, int | None]:
        """The size of each of the repository's files, by its path."""
        if self._on_hub is None:
            log.warning(
                "the download of %s has no list of its files, so some may be lacking; %s", self._url, self.remedy
            )
        return self._sizes

    def find(self, path: str) -> str:
        """Where a file lies. One that only this machine lacks is no `NotFoundError`, as callers pass over those."""
        if path not in self._sizes:
            raise NotFoundError(f"no file matches {self._url}{path}; {self.remedy}")
        found = os.path.join(self._folder, path)
        if not os.path.isfile(found) or os.path.getsize(found) != self._sizes[path]:
            raise StorageError(f"{self._url}{path} was not downloaded, or only in part; {self.remedy}")
        return found
