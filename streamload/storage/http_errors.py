"""Turns statuses, and the errors of aiohttp and of sockets, into ours. No message holds a URL's secrets."""

import os
import socket
import ssl
from contextlib import suppress
from http import HTTPStatus

import aiohttp

from streamload.errors import DeniedError, NotFoundError, StorageError
from streamload.storage.retry import TransientError, asked_wait
from streamload.storage.services.service import Service


def is_transient(status: int, code: str) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505)) or code == "RequestTimeout"


def refusal(name: str, service: Service, response: aiohttp.ClientResponse, code: str) -> Exception:
    """The error for a reply's status, which is a `TransientError` where another attempt may pass."""
    status = response.status
    reason = f"HTTP {status}"
    with suppress(ValueError):
        reason += f" {HTTPStatus(status).phrase}"
    reason += f" ({code})" if code else ""
    if is_transient(status, code):
        return TransientError(reason, wait=asked_wait(response.headers))
    if status in (401, 403):
        return DeniedError("; ".join(filter(None, [f"cannot read {name}: {reason}", service.advice(), service.caveat])))
    return (NotFoundError if status in (404, 410) else StorageError)(f"cannot read {name}: {reason}")


def classify(name: str, error: Exception, patience: float) -> Exception:
    """Turns an error of aiohttp or the socket into a transient or a final one, whose message holds no URL."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "it cannot be verified")
        return StorageError(f"cannot read {name}: the server's certificate is refused: {reason}; see ca_file")
    if isinstance(error, aiohttp.InvalidURL):
        return StorageError(f"cannot read {name}: its address, or the proxy's, is not valid")
    if isinstance(error, TimeoutError):
        return TransientError(f"timed out, as nothing came for {patience:g} s", stalled=True)
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, socket.gaierror):
        return TransientError("the host's name is not known")
    if isinstance(cause, ssl.SSLError):
        return TransientError(f"TLS failed ({getattr(cause, 'reason', None) or type(cause).__name__})")
    if isinstance(cause, OSError) and cause.errno:
        return TransientError(os.strerror(cause.errno).lower())
    return TransientError(f"the reply broke off ({type(error).__name__})")
