"""What the service, its links and the commands agree on: the forms of a link's target, and its secrets."""

import re
from base64 import b64decode
from pathlib import Path
from urllib.parse import urlsplit

from eventservice.errors import UsageError

PREFIX = "link:"  # with its name, that of a link's subscription, sessions and prepared transactions
WEBHOOK = "webhook:"
MASK = "***"
MAX_TARGET = 8192
MAX_SECRET_BYTES = 4096
FORMS = "corbaloc:..., corbaname:..., IOR:..., http(s)://HOST/v1/channels/GROUP/CHANNEL or webhook:URL"

_ADDRESS = r"(iiop)?:(\d\.\d@)?(\[[0-9a-f:.]+\]|[\w.-]+)(:(6553[0-5]|655[0-2]\d|65[0-4]\d\d|[1-6]?\d{1,4}))?"
_ADDRESSES = rf"{_ADDRESS}(,{_ADDRESS})*"
_CORBA = re.compile(
    rf"corbaloc:{_ADDRESSES}/.+|corbaname:{_ADDRESSES}(/[^#]+)?#.+|ior:([0-9a-f]{{2}}){{16,}}",
    re.ASCII | re.IGNORECASE,
)


def link_of(name: str) -> str:
    """Given a name or id that begins with PREFIX, the name of its link; else nothing."""
    return name.split(":")[1] if name.startswith(PREFIX) else ""


def is_webhook(target: str) -> bool:
    return target.startswith(WEBHOOK)


def is_esweb(target: str) -> bool:
    return target.startswith(("http:", "https:"))


def checked_target(text: str) -> str:
    """With its scheme in the usual case. No message quotes it, since a URL may hold a password."""
    scheme, _, rest = text.strip().partition(":")
    target = f"{'IOR' if scheme.lower() == 'ior' else scheme.lower()}:{rest}"
    if len(target) > MAX_TARGET or not re.fullmatch("[!-~]+", target):
        raise UsageError(f"a target is up to {MAX_TARGET} characters; percent-encode blanks and non-ASCII")
    if is_webhook(target) or is_esweb(target):
        _check_url(target)
    elif not _CORBA.fullmatch(target):
        raise UsageError(f"a target is {FORMS}")
    return target


def _check_url(target: str) -> None:
    try:
        url = urlsplit(target.removeprefix(WEBHOOK))
        is_sound = url.scheme in ("http", "https") and (url.hostname or "").encode("idna") and url.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or "@" in url.path + url.fragment:  # the end of a password that has a / or a #
        raise UsageError("the target's URL is not http(s)://HOST[:PORT]/PATH; percent-encode any @, / or #")
    if is_esweb(target) and (
        url.query or "@" in url.netloc or not re.fullmatch(r".*/v1/channels/[^/]+/[^/]+/?", url.path)
    ):
        raise UsageError("write http(s)://HOST/v1/channels/GROUP/CHANNEL, or webhook:URL for any other URL")


def masked(target: str) -> str:
    """Of a webhook's URL it shows only the server, since many receivers put their secret in the path."""
    if not (parts := re.fullmatch(r"(?is)(\s*webhook:.*?://)([^/?#]*@)?([^/?#]*)(.*)", target)):
        return target
    scheme, user, server, rest = parts.groups()
    return scheme + (f"{MASK}@" if user else "") + server + (rest if rest in ("", "/") else f"/{MASK}")


def check_credentials(target: str, secret: str, ca: str) -> None:
    if is_esweb(target) and not secret:
        raise UsageError("this target needs a token with the role supply; give --token-file")
    if secret and not (is_esweb(target) or is_webhook(target)):
        raise UsageError("a CORBA target takes no token; leave out --token-file")
    if len(secret) > MAX_SECRET_BYTES or not re.fullmatch(
        "[!-~\n]*" if is_webhook(target) else "[!-~]*", secret
    ):
        raise UsageError("the token file must hold only the token, in ASCII")
    try:
        signing_keys(secret if is_webhook(target) else "")
    except ValueError:
        raise UsageError("in the token file, what follows whsec_ must be base64") from None
    if ca:
        _check_ca(target, ca)


def _check_ca(target: str, ca: str) -> None:
    import ssl  # only here: commands have to start quickly

    if not target.removeprefix(WEBHOOK).lower().startswith("https:"):
        raise UsageError("--ca is for an https target; CORBA has TLS only through stunnel")
    try:
        ssl.create_default_context(cadata=ca)
    except (ssl.SSLError, TypeError, ValueError):
        raise UsageError("the CA file holds no certificate in PEM form") from None


def signing_keys(secret: str) -> list[bytes]:
    """A webhook's: one on each line, as Standard Webhooks writes them, or else as plain text."""

    def decoded(text: str) -> bytes:
        return b64decode(text + "=" * (-len(text) % 4), validate=True)

    return [decoded(line[6:]) if line.startswith("whsec_") else line.encode() for line in secret.split()]


def certificates_in(text: str) -> str:
    """Of a PEM file, which may also hold a private key."""
    found = re.findall("-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", text, re.DOTALL)
    return "\n".join(found).replace("\r", "") + "\n"


def secret_in(data: bytes) -> str:
    """A token file's content, however it was saved."""
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    return "\n".join(filter(None, map(str.strip, text.splitlines())))


def read_secret(path: str) -> str:
    """Empty unless it is a plain file that this process can read."""
    try:
        if not Path(path).is_file():
            return ""
        with open(path, "rb") as file:
            return secret_in(file.read(4 * MAX_SECRET_BYTES))
    except (OSError, ValueError):
        return ""
