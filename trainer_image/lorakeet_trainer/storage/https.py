"""Downloads a public file over HTTPS. No credentials are ever sent: no key, token, cookie or .netrc."""

import http.client
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from lorakeet.api.class_limits import Limits
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.uris import without_query
from lorakeet_trainer.process.redaction import register_secret


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, limits: Limits | None) -> None:
        self._limits = limits

    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
        request, *_, target = arguments
        if not target.startswith("https://"):
            message = f"{without_query(request.full_url)} redirects to an address that is not https. Use another."
            raise JobError(Reason.ACCESS_DENIED, message)
        if self._limits and not self._limits.allows_host(target):
            host = urllib.parse.urlsplit(target).netloc.rpartition("@")[2]
            message = f"{without_query(request.full_url)} redirects to {host}, which is not in limits.httpsHosts."
            raise JobError(Reason.NOT_ALLOWED, f"{message} Use another address, or have the class list it.")
        return super().redirect_request(*arguments)


def download(url: str, path: Path, max_bytes: int, limits: Limits | None, *, redact: bool = True) -> Path:
    """`redact` removes a signed URL's query from all later output, which is too slow for thousands of URLs."""
    safe_url = without_query(url)
    if redact:
        register_secret(url.removeprefix(safe_url))
    opener = urllib.request.build_opener(_CheckedRedirects(limits))
    path.parent.mkdir(parents=True, exist_ok=True)
    request = urllib.request.Request(
        urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "lorakeet"}
    )
    try:
        with opener.open(request, timeout=60) as response, path.open("wb") as file:
            while chunk := response.read(1 << 20):
                if file.tell() + len(chunk) + (response.length or 0) > max_bytes:
                    raise JobError(Reason.INVALID_DATA, f"{safe_url} is larger than {max_bytes >> 30} GiB. Split it.")
                file.write(chunk)
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)
    except urllib.error.HTTPError as error:
        if error.code in (401, 403):
            message = f"{safe_url} answered {error.code}. No credentials are sent, so use a public or a signed URL."
            raise JobError(Reason.ACCESS_DENIED, message) from None
        transient = error.code >= 500 or error.code in (408, 429)
        reason = Reason.STORAGE_UNAVAILABLE if transient else Reason.NOT_FOUND
        raise JobError(reason, f"{safe_url} answered {error.code} {error.reason}. Check the address.") from None
    except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
        raise JobError(Reason.STORAGE_UNAVAILABLE, f"{safe_url} could not be downloaded: {error!r}") from None
    return path
