"""The checks of --cors-origin, --tls-cert and --tls-key, which come before a model is fetched."""

import re
import ssl
from pathlib import Path
from typing import NoReturn

from loramux.app.common.startup import CannotStart

ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d{1,5})?")
DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def read_origins(given: list[str], has_keys: bool) -> tuple[str, ...]:
    """Each as a browser spells it in the header `Origin`."""
    origins = []
    for text in given:
        origin = text.strip().lower().removesuffix("/")
        if origin == "*" and not has_keys:
            raise CannotStart("--cors-origin '*' would let any web page load adapters. Name the origins, or set a key.")
        if origin != "*" and not ORIGIN.fullmatch(origin):
            raise CannotStart(
                f"--cors-origin {text!r} is not an origin. Write it like https://app.example.com or "
                "http://localhost:3000, with no path and no wildcard, and repeat the flag for each."
            )
        origins.append(origin.removesuffix(DEFAULT_PORTS.get(origin.partition(":")[0], "")))
    return tuple(origins)


def check_tls(cert: str | None, key: str | None) -> None:
    """Load the files as uvicorn will."""

    def encrypted() -> NoReturn:  # OpenSSL would ask the terminal
        raise CannotStart("The TLS key has a passphrase. Give a copy without one, from `openssl pkey -in FILE`.")

    if not cert:
        if key:
            raise CannotStart("--tls-key needs --tls-cert.")
        return
    for flag, path in {"--tls-cert": cert, "--tls-key": key or cert}.items():
        try:  # no message has the value, which may be the key itself
            if not Path(path).is_file():
                raise CannotStart(f"{flag} does not name a file. Give the path of one in PEM.")
            Path(path).open("rb").close()
        except OSError as error:
            raise CannotStart(f"The file of {flag} cannot be read: {error.strerror}.") from None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cert)
    except ssl.SSLError:
        raise CannotStart("The file of --tls-cert has no certificate in PEM (BEGIN CERTIFICATE).") from None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, encrypted)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            detail = "The TLS key is not that of the first certificate in --tls-cert. Put the server's own first."
        elif error.reason and error.reason != "PEM_LIB":
            detail = f"OpenSSL refuses the certificate or its key: {error.reason}."
        else:
            detail = f"The file of {'--tls-key' if key else '--tls-cert'} has no private key in PEM."
            detail += "" if key else " Name its file with --tls-key."
        raise CannotStart(detail) from None
