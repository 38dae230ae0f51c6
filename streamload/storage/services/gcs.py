"""Google Cloud Storage, through its XML interface."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import quote

from streamload.storage.options import Options
from streamload.storage.services.credentials import Credentials, require
from streamload.storage.services.s3 import list_bucket
from streamload.storage.services.service import Get, ListedObject, Service
from streamload.storage.urls import Url

if TYPE_CHECKING:
    from yarl import URL

_GCSFS_WORDS = "anon", "browser", "cache", "cloud", "google_default"
_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_only"]


class Gcs(Service):
    """A bucket in Google Cloud Storage."""

    own_options = ("service_account",)

    def __init__(self, root: Url, options: Options) -> None:
        self._payer = options.requester_pays
        if self._payer is True:
            self._payer = os.environ.get("GOOGLE_CLOUD_PROJECT", "")
            if not self._payer:
                raise ValueError("give the id of the project that pays as requester_pays, or set GOOGLE_CLOUD_PROJECT")
        emulator = None if options.endpoint else os.environ.get("STORAGE_EMULATOR_HOST")
        endpoint = options.endpoint or emulator or "https://storage.googleapis.com"
        self._address = f"{'' if '://' in endpoint else 'http://'}{endpoint.rstrip('/')}/{root.authority}"
        if isinstance(options.token, str) and (options.token in _GCSFS_WORDS or options.token.endswith(".json")):
            raise ValueError(
                "token is a bearer token here, unlike in gcsfs. Give anonymous=True, service_account= with the path of "
                "a key file, or nothing for the default credentials"
            )
        if options.anonymous:
            self.credentials = Credentials()
        elif options.token or (emulator and not options.service_account):
            self.credentials = Credentials.of_token(options.token)
        else:
            require("google.auth.transport.requests", "gcs")
            self.credentials = Credentials(source=partial(_find_token, options.service_account))

    def locate(self, url: Url) -> str:
        return f"{self._address}/{quote(url.path)}"

    async def list(self, get: Get, prefix: Url, *, recursive: bool) -> list[ListedObject]:
        return await list_bucket(get, lambda: self._address, prefix, recursive)

    def authorize(self, url: "URL", headers: dict[str, str]) -> None:
        # Without this, an object stored with Content-Encoding: gzip comes unpacked, and without ranges.
        if "range" in headers:
            headers["accept-encoding"] = "gzip"
        if self._payer:
            headers["x-goog-user-project"] = str(self._payer)
        super().authorize(url, headers)


def _find_token(key_file: str | None) -> Callable[[], str] | None:
    import google.auth
    import requests
    from google.auth.exceptions import DefaultCredentialsError
    from google.auth.transport.requests import Request
    from google.oauth2 import service_account

    if key_file:
        found = service_account.Credentials.from_service_account_file(key_file, scopes=_SCOPES)
    else:
        try:
            found, _ = google.auth.default(scopes=_SCOPES)
        except DefaultCredentialsError:
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                raise
            return None

    def current() -> str:
        if not found.valid:
            with requests.Session() as session:
                found.refresh(Request(session))
        return str(found.token)

    return current
