"""Reads the errors of obstore and boto3, and says what went wrong without their secrets.

Their messages quote whole URLs and servers' replies, which may quote a key. Of a reply, only the
status and the error code are passed on.
"""

import errno
import re

from functional_loader.sources.storage import outages
from functional_loader.sources.storage.locations import cloud_settings, is_secret, shown
from functional_loader.sources.storage.outages import Failure

_KEYS = {
    "s3": ("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE", "AWS"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE"),
    "az": ("AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY", "AZURE"),
}
_LOGGING_IN = re.compile(r"source: \w*(TokenRequest|Credential)|/latest/(api/token|meta-data)")
_PASSING = (outages.INTERRUPTED, outages.UNREACHABLE, errno.ETIMEDOUT)
NO_RANGE = errno.ENOTSUP  # The reply's status does not say that it holds a range.
ODD_KEY = errno.EILSEQ  # obstore refuses keys with `//`, `.` or `..` parts or control characters.


def diagnose(url: str, error: Exception) -> Failure:
    text = str(error)
    variables, cloud = _KEYS[url[:2]]
    keys = (
        f"Check the credentials ({variables}), "
        f"or set {cloud}_SKIP_SIGNATURE=true for a public bucket."
    )
    if re.search(r"EmptySegment|BadSegment|Could not parse path", text):
        advice = "Rename that object, or name the wanted folders so that it is not listed."
        return Failure(ODD_KEY, f"obstore cannot handle a key: {_summary(text)}", advice)
    failure = _of_request(text, keys)
    if _LOGGING_IN.search(text):
        why = failure.reason if failure else _summary(text)
        # The service that hands out tokens may be down, or this machine may have none.
        code = outages.UNREACHABLE if failure and failure.code in _PASSING else errno.EACCES
        return Failure(code, f"no usable credentials were found: {why}", keys)
    if isinstance(error, FileNotFoundError):
        return outages.of_status(404, keys)
    advice = f"Check the URL and the {cloud}_ settings."
    return failure or Failure(errno.EINVAL, _summary(text), advice)


def _of_request(text: str, keys: str) -> Failure | None:
    if status := re.search(r"status code: (\d{3})", text):
        code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)
        return outages.of_status(int(status[1]), keys, code[1] if code else "")
    if "BareRedirect" in text:
        return Failure(errno.EINVAL, "the bucket is in another region", "Set AWS_REGION.")
    if re.search(r"source: (NotPartial|RangeNotSupported)", text):
        return Failure(NO_RANGE, "the server does not support range requests")
    if re.search(r"UnexpectedRange|ContentRange|BodyToo", text):
        return Failure(outages.WRONG_REPLY, "the server sent other bytes than those asked for")
    if "InvalidCertificate" in text:
        return Failure(errno.EIO, "the server's certificate is not trusted")
    if re.search(r"kind: Connect|\bConnect,", text):
        return Failure(outages.UNREACHABLE, "no connection could be made")
    if re.search(r"kind: Timeout|TimedOut", text):
        return Failure(errno.ETIMEDOUT, "the request timed out")
    if "HttpError" in text and "kind: Builder" not in text:
        return Failure(outages.INTERRUPTED, "the connection broke before the reply was complete")
    return None


def _summary(text: str) -> str:
    """The first line of a library's message, without URLs' queries or the settings' secrets."""
    line = re.sub(r"https?://\S+", lambda url: shown(url[0]), text.strip().partition("\n")[0])
    for name, value in cloud_settings().items():
        if value and is_secret(name):
            line = line.replace(value, f"${name}")
    # A parser quotes the value that it did not expect, which may be part of a key.
    return re.sub(r'string ".*"', "a string", line)[:400].rstrip(".")
