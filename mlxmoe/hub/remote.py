"""A Hub repository's files, and their bytes from any offset, through Xet or plain HTTP."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from mlxmoe.errors import DownloadError
from mlxmoe.hub.transfers import Transfer, is_transient

CONNECT_SECONDS = 5
LONGEST_RANGE = 10**10  # bytes; the Hub refuses a request for more than 50 GB


@dataclass(frozen=True)
class RemoteFile:
    repo: str
    commit: str
    name: str
    size: int
    blob_id: str  # its name in the cache
    sha256: str | None
    xet_hash: str | None


def list_files(repo: str, revision: str, transfer: Transfer) -> dict[str, RemoteFile]:
    _check_proxy_settings()
    commit = _commit_of(repo, revision, transfer)
    files = {}
    for entry in hub.HfApi().list_repo_tree(repo, revision=commit, recursive=True):  # which retries by itself
        if isinstance(entry, hub.RepoFile):
            sha256 = entry.lfs.sha256 if entry.lfs else None
            file = RemoteFile(repo, commit, entry.path, entry.size, sha256 or entry.blob_id, sha256, entry.xet_hash)
            # These become paths here.
            if commit.isalnum() and file.blob_id.isalnum() and ".." not in file.name.split("/") and file.name[0] != "/":
                files[file.name] = file
    return files


def _check_proxy_settings() -> None:
    """Makes the HTTP client, so that proxy settings which it cannot use get a clear error."""
    try:
        hub.get_session()
    except (ValueError, httpx2.InvalidURL) as error:
        raise DownloadError(
            f"The proxy settings cannot be used: {error}. Check ALL_PROXY, HTTPS_PROXY and NO_PROXY. "
            "A proxy's address starts with http://, https://, socks5:// or socks5h://."
        ) from None


def _commit_of(repo: str, revision: str, transfer: Transfer) -> str:
    timeout: Any = httpx2.Timeout(constants.HF_HUB_ETAG_TIMEOUT, connect=CONNECT_SECONDS)
    failures = count()
    while True:
        try:
            return str(
                hub.HfApi().model_info(repo, revision=None if revision == "main" else revision, timeout=timeout).sha
            )
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError):
            raise  # this is the first request, so the machine is offline: say so at once
        except httpx2.HTTPError as error:
            transfer.back_off(error, next(failures))


def list_branches(repo: str) -> list[str]:
    """A repository's branches. They serve only as a hint, so a failure gives none."""
    with suppress(httpx2.HTTPError, ValueError, KeyError):
        return sorted(branch.name for branch in hub.HfApi().list_repo_refs(repo).branches)
    return []


def read(file: RemoteFile, start: int, end: int, transfer: Transfer, xet: bool = False) -> Iterator[bytes]:
    """A file's bytes from `start` to `end`, taken up again wherever a connection breaks."""
    xet = xet and bool(file.xet_hash) and not constants.HF_HUB_DISABLE_XET and find_spec("hf_xet") is not None
    failures = 0
    while start < end:
        source = _from_xet if xet and transfer.xet_works else _from_http
        began = start
        try:
            with closing(source(file, start, end, transfer)) as pieces:
                for data in pieces:
                    transfer.pause()
                    start += len(data)
                    yield data
            if start == began:
                raise httpx2.ReadError("it sent no data")
        except Exception as error:  # hf_xet raises all kinds
            transfer.pause()
            failures = 0 if start > began else failures
            if source is _from_http or (isinstance(error, HfHubHTTPError) and is_transient(error)):
                transfer.back_off(error, failures)
                failures += 1
            elif start == began:  # after retries of its own; some networks block its hosts
                transfer.xet_works = False
                transfer.warnings.append("Xet, the Hub's faster transfer, has failed. Going on over plain HTTP.")


def _timeout() -> httpx2.Timeout:
    return httpx2.Timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT, connect=CONNECT_SECONDS)


def _from_http(file: RemoteFile, start: int, end: int, _: Transfer) -> Generator[bytes]:
    """The first part of a range of a file's bytes, over plain HTTP."""
    last = min(end, start + LONGEST_RANGE) - 1
    headers = build_hf_headers() | {"Accept-Encoding": "identity", "Range": f"bytes={start}-{last}"}
    url = hub.hf_hub_url(file.repo, file.name, revision=file.commit)
    with hub.get_session().stream("GET", url, headers=headers, timeout=_timeout(), follow_redirects=True) as response:
        hf_raise_for_status(response)
        at = start if response.status_code == 206 else 0  # a server may ignore the range
        for data in response.iter_bytes():
            yield data[max(0, start - at) : max(0, end - at)]
            at += len(data)
            if at >= end and response.status_code != 206:
                return


def _from_xet(file: RemoteFile, start: int, end: int, transfer: Transfer) -> Generator[bytes]:
    """A range of a file's bytes from Xet, as a stream, since its download to a file cannot resume."""
    import hf_xet

    url = f"{constants.ENDPOINT}/api/models/{file.repo}/xet-read-token/{file.commit}"
    headers = build_hf_headers()
    response = hub.get_session().get(url, headers=headers, timeout=_timeout())
    hf_raise_for_status(response)
    access = response.json()
    with _xet_session(transfer).new_download_stream_group(
        endpoint=access["casUrl"],
        token=access["accessToken"],
        token_expiry_unix_secs=access["exp"],
        token_refresh_url=url,
        token_refresh_headers=headers,
    ) as group:
        yield from group.download_stream(hf_xet.XetFileInfo(file.xet_hash, file.size), start=start, end=end)


def _xet_session(transfer: Transfer) -> Any:
    """The Xet session that all of a model's files share, with its limits on memory and connections."""
    import hf_xet

    with transfer.lock:
        if transfer.xet_session is None:
            config = hf_xet.XetConfig()
            if constants.HF_HUB_DISABLE_TELEMETRY:
                config = config.with_config("telemetry.enabled", False)
            transfer.xet_session = hf_xet.XetSession(config)
            transfer.on_stop.append(transfer.xet_session.sigint_abort)
    transfer.pause()  # in case it stopped just before
    return transfer.xet_session
