"""Azure Blob Storage, and the Data Lake accounts on top of it."""

import base64
import binascii
import hmac
import os
import time
from collections.abc import Callable
from email.utils import formatdate
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlencode, urlsplit

from streamload.storage.options import Options
from streamload.storage.services.credentials import Credentials, require
from streamload.storage.services.service import Get, ListedObject, Service, parse_listing, plain_etag
from streamload.storage.urls import Url

if TYPE_CHECKING:
    from yarl import URL

_VERSION = "2023-11-03"
_SCOPE = "https://storage.azure.com/.default"
_RENEW_AHEAD_SECONDS = 240
_SIGNED_HEADERS = (
    *("content-encoding", "content-language", "content-length", "content-md5", "content-type", "date"),
    *("if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range"),
)


def _environment(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)), None)


def _account_at(endpoint: str | None) -> str | None:
    """The account that an endpoint names: in its host, or as emulators do in its path. A custom domain names none."""
    parts = urlsplit(endpoint or "")
    labels = (parts.hostname or "").split(".")
    if {"blob", "dfs"} & set(labels[1:]) and {"core", "azure"} & set(labels[2:]):
        return labels[0].removesuffix("-secondary")
    is_emulator = parts.port is not None and parts.path.strip("/").isalnum()
    return parts.path.strip("/") if is_emulator else None


def _connection_settings(options: Options) -> tuple[dict[str, str], str | None]:
    """The members of the connection string, and the account that it is for."""
    text = options.connection_string or _environment("CONNECTION_STRING") or ""
    settings = {name.strip().lower(): value for name, _, value in (item.partition("=") for item in text.split(";"))}
    return settings, settings.get("accountname") or _account_at(settings.get("blobendpoint"))


class Azure(Service):
    """A container in Azure Blob Storage, reached with an account key, a SAS or a token."""

    own_options = "account", "account_key", "sas_token", "connection_string"

    @classmethod
    def host_of(cls, url: Url, options: Options) -> str | None:
        if options.endpoint or not (host := url.authority.partition("@")[2]):
            return None
        settings, owner = _connection_settings(options)
        account, suffix = host.partition(".")[0], host.split(".", 2)[2] if host.count(".") > 2 else None
        own = options.account, owner, _environment("ACCOUNT_NAME", "ACCOUNT"), _account_at(_environment("ENDPOINT"))
        is_own = account in own and suffix in (None, settings.get("endpointsuffix", "core.windows.net"))
        return None if is_own else f"{account}.blob.{suffix or 'core.windows.net'}"

    def __init__(self, root: Url, options: Options) -> None:
        container, _, host = root.authority.partition("@")
        named = host.partition(".")[0] or options.account
        settings, owner = _connection_settings(options)
        if named and owner not in (None, named):
            settings, owner = {}, None
        self._account = named or owner or _environment("ACCOUNT_NAME", "ACCOUNT") or ""
        if named and (other := _account_at(options.endpoint)) not in (None, named):
            raise ValueError(f"{root.name} is in the account {named!r}, but the endpoint is that of {other!r}")
        endpoint = options.endpoint or settings.get("blobendpoint")
        if not endpoint and not (named and _account_at(_environment("ENDPOINT")) not in (None, named)):
            endpoint = _environment("ENDPOINT")
        if not endpoint:
            if not self._account:
                raise ValueError(f"{root.name} needs storage={{'account': ...}}, or AZURE_STORAGE_ACCOUNT_NAME")
            suffix = host.split(".", 2)[2] if host.count(".") > 2 else settings.get("endpointsuffix")
            protocol = settings.get("defaultendpointsprotocol", "https")
            endpoint = f"{protocol}://{self._account}.blob.{suffix or 'core.windows.net'}"
        self._address = f"{endpoint.rstrip('/')}/{container}"

        key, sas = options.account_key, options.sas_token
        if options.anonymous:
            key = sas = None
        elif not (key or sas or options.token):
            key, sas = settings.get("accountkey"), settings.get("sharedaccesssignature")
            if not (key or sas):
                key, sas = _environment("ACCOUNT_KEY", "KEY"), _environment("SAS_TOKEN", "SAS_KEY")
        self._sas = sas and sas.lstrip("?")
        self._key = self._decode(key) if key and not sas else None
        if key or sas or options.anonymous:
            self.credentials = Credentials()
        elif options.token:
            self.credentials = Credentials.of_token(options.token)
        else:
            require("azure.identity", "azure")
            self.credentials = Credentials(source=_find_token)

    def _decode(self, key: str) -> bytes:
        if not self._account:
            raise ValueError("an Azure account key needs storage={'account': ...} too")
        try:
            return base64.b64decode(key, validate=True)
        except binascii.Error:
            raise ValueError("the Azure account key is not in base64") from None

    def _with_sas(self, address: str) -> str:
        return f"{address}{'&' if '?' in address else '?'}{self._sas}" if self._sas else address

    def locate(self, url: Url) -> str:
        return self._with_sas(f"{self._address}/{quote(url.path)}")

    def identity(self, url: Url) -> str:
        return f"{self._address}/{url.path}"

    async def list(self, get: Get, prefix: Url, *, recursive: bool) -> list[ListedObject]:
        query = {"restype": "container", "comp": "list"}
        query |= {"prefix": prefix.path} if prefix.path else {}
        query |= {} if recursive else {"delimiter": "/"}
        found = []
        while True:
            page = await get(lambda: self._with_sas(f"{self._address}?{urlencode(query, quote_via=quote)}"))
            root = parse_listing(page, prefix, "EnumerationResults")
            for blob in root.iterfind("Blobs/Blob"):
                if blob.findtext("Properties/ResourceType") != "directory":
                    name, size = blob.findtext("Name", ""), blob.findtext("Properties/Content-Length")
                    name = name if blob.find("Name[@Encoded='true']") is None else unquote(name)
                    found.append(
                        ListedObject(name, int(size) if size else None, plain_etag(blob.findtext("Properties/Etag")))
                    )
            query["marker"] = root.findtext("NextMarker", "")
            if not query["marker"]:
                return found

    def authorize(self, url: "URL", headers: dict[str, str]) -> None:
        headers |= {"x-ms-version": _VERSION, "x-ms-date": formatdate(usegmt=True)}
        if self._key is None:
            super().authorize(url, headers)
            return
        lines = [
            "GET",
            *(headers.get(name, "") for name in _SIGNED_HEADERS),
            *(f"{name}:{value}" for name, value in sorted(headers.items()) if name.startswith("x-ms-")),
            f"/{self._account}{url.raw_path}",
            *(f"{name}:{value}" for name, value in sorted(url.query.items())),
        ]
        signature = base64.b64encode(hmac.digest(self._key, "\n".join(lines).encode(), "sha256")).decode()
        headers["authorization"] = f"SharedKey {self._account}:{signature}"

    def advice(self) -> str:
        return "" if self._key or self._sas else super().advice()


def _find_token() -> Callable[[], str]:
    from azure.identity import DefaultAzureCredential

    token, expires = "", 0

    def current() -> str:
        nonlocal token, expires
        if time.time() > expires - _RENEW_AHEAD_SECONDS:
            with DefaultAzureCredential() as credential:
                token, expires = credential.get_token(_SCOPE)
        return token

    return current
