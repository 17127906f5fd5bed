"""The usual variables and files of each cloud's own tools that obstore does not read itself."""

import configparser
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from onnxserve.core.errors import StartupFailed, quoted

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST"),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", re.ASCII)
_AWS_KEYS = {
    "aws_access_key_id": "access_key_id",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "session_token",
}
# Only AWS's own tools follow these.
_AWS_INDIRECT = {"role_arn", "credential_process", "sso_session", "sso_start_url", "login_session"}
_AWS_CONTAINER = ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI")


class NoAccess(Exception):
    """The message holds no secret."""


class Access(NamedTuple):
    config: dict[str, Any]
    client_options: dict[str, Any]


def tidy_variables(scheme: str) -> None:
    """Before any thread starts. Raises StartupFailed.

    A secret often ends in a line break, and Compose leaves a variable unset by making it empty.
    obstore would take both at their word.
    """
    for name, value in list(os.environ.items()):
        if name.startswith(_PREFIXES[scheme]) and (value != value.strip() or not value):
            os.environ[name] = value.strip()
            if not value.strip():
                del os.environ[name]
    for name in _ENDPOINTS[scheme]:
        if os.environ.get(name) and not _URL.fullmatch(os.environ[name]):
            raise StartupFailed(f"{name} is not of the form https://HOST[:PORT] or http://...")


def read_access(scheme: str) -> Access:
    """Blocks, since keys in a file may have been renewed. Raises NoAccess."""
    endpoint = _variable(*_ENDPOINTS[scheme])
    config = {"s3": _aws, "gs": _google, "az": _azure}[scheme](endpoint)
    endpoint = config.get("endpoint", endpoint)
    options: dict[str, Any] = {"allow_http": endpoint.startswith("http://")}
    if scheme == "s3" and (bundle := _variable("AWS_CA_BUNDLE")):
        try:
            options["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            raise NoAccess(f"AWS_CA_BUNDLE cannot be read: {error.strerror}") from None
    return Access(config, options)


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def is_on(name: str) -> bool:
    return _variable(name).lower() in ("true", "1", "yes", "on")


def _aws(endpoint: str) -> dict[str, Any]:
    name = _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or "default"
    section = name if name == "default" else f"profile {name}"
    profile = _section("AWS_CONFIG_FILE", "config", section)
    profile |= _section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name)
    config = {}
    if region := _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region"):
        config["region"] = region
    if not endpoint and "endpoint_url" in profile:
        config["endpoint"] = profile["endpoint_url"]
    # With only one of these two, obstore would ask the metadata service.
    has_role = _variable("AWS_WEB_IDENTITY_TOKEN_FILE") and _variable("AWS_ROLE_ARN")
    if _variable("AWS_ACCESS_KEY_ID") or has_role or is_on("AWS_SKIP_SIGNATURE"):
        return config
    # Going on would silently act as the machine, and not as whoever was asked for.
    if indirect := sorted(_AWS_INDIRECT & profile.keys()):
        raise NoAccess(
            f"the AWS profile {quoted(name)} uses {indirect[0]}, which is not followed; "
            'run `eval "$(aws configure export-credentials --format env)"` first'
        )
    if name != "default" and not profile:
        raise NoAccess(f"there is no AWS profile {quoted(name)}")
    keys = {ours: profile[theirs] for theirs, ours in _AWS_KEYS.items() if profile.get(theirs)}
    if not (keys or _variable(*_AWS_CONTAINER)) and is_on("AWS_EC2_METADATA_DISABLED"):
        raise NoAccess(
            "there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_PROFILE, or for a public bucket AWS_SKIP_SIGNATURE=true"
        )
    return config | keys


def _section(variable: str, file_name: str, section: str) -> dict[str, str]:
    path = os.path.expanduser(_variable(variable) or f"~/.aws/{file_name}")  # noqa: PTH111
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(path, encoding="utf-8")
    except (configparser.Error, UnicodeError):  # Their words would quote the line.
        raise NoAccess(f"{path} is not an INI file") from None
    return dict(parser[section]) if parser.has_section(section) else {}


def _google(endpoint: str) -> dict[str, Any]:
    is_emulator = endpoint and not _variable("GOOGLE_BASE_URL")
    return {"base_url": endpoint.rstrip("/"), "skip_signature": True} if is_emulator else {}


def _azure(endpoint: str) -> dict[str, Any]:
    parts = (
        each.partition("=") for each in _variable("AZURE_STORAGE_CONNECTION_STRING").split(";")
    )
    joined = {name.strip().lower(): value for name, _, value in parts}
    account = _variable("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    account = account or joined.get("accountname", "")
    endpoint = endpoint or joined.get("blobendpoint", "")
    if not endpoint and "endpointsuffix" in joined:
        endpoint = f"https://{account}.blob.{joined['endpointsuffix']}"
    if not account and (host := re.match(r"https://(\w+)\.blob\.", endpoint)):
        account = host[1]
    if not account:
        raise NoAccess("set AZURE_STORAGE_ACCOUNT, or AZURE_STORAGE_CONNECTION_STRING")
    config = {
        "account_name": account,
        "account_key": _variable("AZURE_STORAGE_KEY") or joined.get("accountkey"),
        "sas_key": joined.get("sharedaccesssignature"),
        "endpoint": endpoint.rstrip("/"),
    }
    return {name: value for name, value in config.items() if value}
