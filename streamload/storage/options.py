"""The `storage=` options, checked and under one name each."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import urlsplit

from streamload.arguments import byte_size, flag, integer, number

_ALIASES = {
    "access_key": "access_key_id",
    "account_name": "account",
    "anon": "anonymous",
    "bearer_token": "token",
    "ca_bundle": "ca_file",
    "cafile": "ca_file",
    "endpoint_url": "endpoint",
    "key": "access_key_id",
    "max_retries": "retries",
    "profile_name": "profile",
    "read_timeout": "timeout",
    "region_name": "region",
    "request_payer": "requester_pays",
    "secret": "secret_access_key",
    "secret_key": "secret_access_key",
    "skip_signature": "anonymous",
    "verify": "ca_file",
}
_INSTEAD = {
    "addressing_style": "give virtual_hosted=True or False",
    "client_kwargs": "give its members, such as endpoint_url, as options of their own",
    "ca_file": "give the path of the certificates to trust",
    "token": "give anonymous=True",
}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True, kw_only=True, repr=False)
class Options:
    """How to reach remote stores. docs/remote.md describes each."""

    endpoint: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    token: str | Callable[[], str] | None = None
    anonymous: bool = False
    ca_file: str | None = None

    retries: int | None = None
    timeout: float = 30.0
    connections: int = 64
    part_size: int = 2 << 20
    read_ahead: int = 128 << 20

    region: str | None = None
    profile: str | None = None
    access_key_id: str | None = None
    secret_access_key: str | None = None
    session_token: str | Callable[[], str] | None = None
    requester_pays: bool | str = False
    virtual_hosted: bool | None = None

    service_account: str | None = None

    account: str | None = None
    account_key: str | None = None
    sas_token: str | None = None
    connection_string: str | None = None

    wants_stored_token: bool = False
    """No option of its own, but `token=True`, which asks huggingface_hub for the token of its login."""

    def given(self, names: Iterable[str]) -> list[str]:
        """Those of these options that are set."""
        return [name for name in names if getattr(self, name) not in (None, {})]

    def __repr__(self) -> str:
        default = Options()
        given = (item.name for item in fields(self) if getattr(self, item.name) != getattr(default, item.name))
        return f"Options({', '.join(f'{name}=...' for name in given)})"

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> "Options":
        if given is None:
            return cls()
        if not isinstance(given, Mapping):
            raise TypeError(f"storage must be a dict of options, not a {type(given).__name__}")
        known = [item.name for item in fields(cls) if item.name != "wants_stored_token"]
        values: dict[str, Any] = {}
        for spelling, value in given.items():
            name = str(spelling).lower().removeprefix("aws_")
            name = _ALIASES.get(name, name)
            if name not in known:
                advice = _INSTEAD.get(name) or f"the options are {', '.join(known)}"
                raise ValueError(f"unknown storage option {spelling!r}; {advice}")
            if name in ("ca_file", "token") and isinstance(value, bool):  # As requests and huggingface_hub take them.
                if not value:
                    raise ValueError(f"storage[{spelling!r}] cannot be False; {_INSTEAD[name]}")
                if name == "token":
                    values["wants_stored_token"] = True
                continue
            if name in values:
                raise ValueError(f"the storage option {name!r} is given twice, once as {spelling!r}")
            if value is not None:
                values[name] = _CHECKS.get(name, _text)(f"storage[{spelling!r}]", value)
        if ("access_key_id" in values) != ("secret_access_key" in values):
            raise ValueError("storage needs both access_key_id and secret_access_key, or neither")
        if "session_token" in values and "access_key_id" not in values:
            raise ValueError("storage['session_token'] needs its access_key_id and secret_access_key too")
        if "access_key_id" in values and "token" in values and "session_token" not in values:
            values["session_token"] = values.pop("token")  # As s3fs names it. It must never serve as a bearer token.
        return cls(**values)


def _text(name: str, value: object) -> str:
    # The value may be a secret, so no message shows it.
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not a {type(value).__name__}")
    if not value.strip() or not value.strip().isprintable():
        raise ValueError(f"{name} must be one line of text")
    return value.strip()


def _token(name: str, value: object) -> object:
    return value if callable(value) else _text(name, value)


def _endpoint(name: str, value: object) -> str:
    endpoint = _text(name, value)
    parts = urlsplit(endpoint)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
        raise ValueError(f"{name} must be an http:// or https:// URL, without credentials or a query")
    return endpoint.rstrip("/")


def _headers(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict of strings, not a {type(value).__name__}")
    if not all(isinstance(header, str) and _HEADER_NAME.fullmatch(header) for header in value):
        raise ValueError(f"{name} has a key that is not the name of a header")
    if any(header.lower() == "range" for header in value):
        raise ValueError(f"{name} cannot set Range")
    return {header.lower(): _text(f"{name}[{header!r}]", text) for header, text in value.items()}


def _file(name: str, value: object, exists: Callable[[str], bool] = os.path.isfile) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a file, not a {type(value).__name__}")
    path = os.path.abspath(os.path.expanduser(value))
    if not exists(path):
        raise ValueError(f"{name} must be the path of a file that exists")
    return str(path)


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "endpoint": _endpoint,
    "headers": _headers,
    "token": _token,
    "session_token": _token,
    "anonymous": flag,
    "ca_file": lambda name, value: _file(name, value, os.path.exists),
    "retries": lambda name, value: integer(name, value, 0),
    "timeout": number,
    "connections": integer,
    "part_size": byte_size,
    "read_ahead": byte_size,
    "requester_pays": lambda name, value: (_text if isinstance(value, str) else flag)(name, value),
    "virtual_hosted": flag,
    "service_account": _file,
}
