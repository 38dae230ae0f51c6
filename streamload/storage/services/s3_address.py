"""Where an S3 bucket is, by the options and by AWS's own settings."""

import importlib.util
import os
import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from streamload.errors import StorageError
from streamload.storage.options import Options
from streamload.storage.services.credentials import require

_EXPRESS_SUFFIXES = "--x-s3", "--xa-s3"


class BucketAddress:
    """botocore works it out. Without that, which keys and `anonymous` allow, the options and the environment do."""

    def __init__(self, bucket: str, options: Options) -> None:
        self._bucket, self._options, environment = bucket, options, os.environ.get
        self.region: str = options.region or environment("AWS_REGION") or environment("AWS_DEFAULT_REGION") or ""
        self.endpoint = options.endpoint
        """None for Amazon's own."""
        self.ca_file: str | None = None
        self._addresses: dict[str, str] = {}
        self._session: Any = None
        # botocore reads the first two itself, unless it is told to ignore them.
        standard = environment("AWS_ENDPOINT_URL_S3") or environment("AWS_ENDPOINT_URL")
        self.endpoint = self.endpoint or (None if standard else environment("AWS_ENDPOINT"))
        needs_credentials = options.profile or not (options.anonymous or options.access_key_id)
        if needs_credentials or importlib.util.find_spec("botocore") or (not self.endpoint and _has_own_endpoints()):
            self._read_settings()
        else:
            self.endpoint, self.region = self.endpoint or standard, self.region or "us-east-1"
        if bucket.endswith(_EXPRESS_SUFFIXES) and (not self.endpoint or ".amazonaws.com" in self.endpoint):
            raise ValueError(
                f"s3://{bucket} is an S3 Express directory bucket, whose sessions are not built in. "
                "Give filesystem=s3fs.S3FileSystem()"
            )
        self.url()

    def _read_settings(self) -> None:
        require("botocore.session", "s3")
        from botocore.exceptions import BotoCoreError, ProfileNotFound
        from botocore.session import Session

        self._session = Session(profile=self._options.profile)
        try:
            self.region = self.region or self._session.get_config_variable("region") or "us-east-1"
            self.ca_file = self._session.get_config_variable("ca_bundle")
            with closing(self._client()) as own, closing(self._client(ignore_configured_endpoint_urls=True)) as plain:
                if own.meta.endpoint_url != plain.meta.endpoint_url:
                    self.endpoint = own.meta.endpoint_url
            return
        except ProfileNotFound as error:
            raise ValueError(str(error)) from None
        except BotoCoreError as error:
            reason = type(error).__name__  # Its message may quote a line of the credentials.
        raise StorageError(f"cannot read the AWS configuration files: {reason}")

    def _client(self, **config: Any) -> Any:
        """One that looks for no credentials. A fixed mode keeps it from asking the metadata service for defaults."""
        from botocore import UNSIGNED
        from botocore.config import Config

        if self._options.virtual_hosted is not None:
            config["s3"] = {"addressing_style": "virtual" if self._options.virtual_hosted else "path"}
        settings = Config(signature_version=UNSIGNED, defaults_mode="standard", **config)
        return self._session.create_client("s3", self.region, endpoint_url=self.endpoint, config=settings)

    def url(self) -> str:
        """The bucket's URL in the current `region`, without a slash at its end."""
        if self.region not in self._addresses:
            self._addresses[self.region] = (self._session and self._botocores_url()) or self._plain_url()
        return self._addresses[self.region]

    def _botocores_url(self) -> str | None:
        """Where botocore would send a listing. It is None for a name that botocore refuses and other stores allow."""
        from botocore.exceptions import ParamValidationError

        def stop(request: Any, **_: object) -> None:
            raise _AddressedError(request.url)

        with closing(self._client()) as client, suppress(ParamValidationError):
            client.meta.events.register("request-created.s3", stop)
            try:
                client.list_objects_v2(Bucket=self._bucket)
            except _AddressedError as addressed:
                return str(addressed).partition("?")[0].rstrip("/")
        return None

    def _plain_url(self) -> str:
        domain = "amazonaws.com.cn" if self.region.startswith("cn-") else "amazonaws.com"
        endpoint = (self.endpoint or f"https://s3.{self.region}.{domain}").rstrip("/")
        virtual = self._options.virtual_hosted
        if virtual is None:
            # Amazon's certificate does not cover a bucket's name with dots.
            virtual = not self.endpoint and re.fullmatch(r"[a-z0-9-]+", self._bucket) is not None
        return endpoint.replace("://", f"://{self._bucket}.", 1) if virtual else f"{endpoint}/{self._bucket}"


class _AddressedError(Exception):
    """Stops a request of botocore's before it is sent, and carries its URL."""


def _has_own_endpoints() -> bool:
    """Whether the AWS configuration names an endpoint, so that Amazon's may be the wrong one."""
    path = Path(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config").expanduser()
    return path.is_file() and b"endpoint_url" in path.read_bytes()
