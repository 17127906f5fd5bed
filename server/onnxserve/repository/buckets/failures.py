"""Why a bucket did not answer, in words of our own.

obstore's message holds the request's URL and the server's reply, and either may repeat a token.
"""

import re

_NETWORK = (
    (r"kind: Timeout|TimedOut", "the server did not answer in time"),
    (r"ConnectionRefused", "the connection was refused"),
    (r"dns error|failed to lookup", "the server's name is not known"),
    (r"kind: Connect", "no connection could be made"),
    (r"HttpError|ContentRange|Range request|NotPartial", "the connection was lost"),
    (r"invalid (list|XML) response|InvalidListResponse", "the reply is not a listing"),
)
_LASTING = (
    (r"BareRedirect", "the bucket is in another region; set AWS_REGION"),
    (r"InvalidCertificate", "the server's certificate is not trusted"),
    (r"InvalidContentType", "the server does not speak TLS; its address may need http://"),
    (r"BadScheme", "the server's address is http://, and was not given as the endpoint"),
    (r"Invalid(Access|Sas)?Key|DecodeSasKey", "the key is not of a valid form"),
    (r"OpenCredentials", "the file of credentials cannot be read"),
    (r"DecodeCredentials|MissingKey|ReadPem", "the file of credentials is not of a known form"),
    (r"Missing(AccessKeyId|SecretAccessKey)", "it takes both an access key's id and its secret"),
    (r"InvalidHeaderValue|InvalidUri", "a key or an address holds a character that it cannot"),
)
_METADATA = re.compile(r"/latest/api/token|/computeMetadata/|/metadata/identity/")
_PASSING_STATUSES = (408, 429)


class BucketFailed(Exception):
    """The message holds no secret."""

    def __init__(self, message: str, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass  # An outage or throttling, which waiting may cure.


class ObjectChanged(BucketFailed):
    """It is no longer the one that was listed."""


def failure_of(action: str, error: BaseException) -> BucketFailed:
    text = str(error)
    status = re.search(r"status code: (\d{3})", text)
    if _METADATA.search(text):
        return BucketFailed(
            f"{action}: no credentials are set, and the cloud's metadata service gives none"
        )
    if status:
        number, code = int(status[1]), re.search(r"<Code>([A-Za-z.]{1,64})</Code>", text)
        cause = f"the server answers {number}{f' {code[1]}' if code else ''}"
        if number in (401, 403) or "Token" in cause:
            cause += "; check the credentials, which must be allowed to list and to read"
        may_pass = number >= 500 or number in _PASSING_STATUSES
        return BucketFailed(f"{action}: {cause}", may_pass)
    for causes, may_pass in ((_LASTING, False), (_NETWORK, True)):
        for pattern, cause in causes:
            if re.search(pattern, text):
                return BucketFailed(f"{action}: {cause}", may_pass)
    # The names of the library's nested errors say what kind of trouble it is, and no more.
    kinds = re.findall(r"^ *source: ([A-Z][A-Za-z]+)(?:,| \{|\()$", text, re.M)
    return BucketFailed(f"{action}: {', '.join([type(error).__name__, *kinds])}")
