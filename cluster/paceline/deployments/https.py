"""TLS on the API. Serve's proxy does the work, but fails late and obscurely on a bad file."""

import os
import ssl
from collections.abc import Mapping
from typing import Any

from paceline_workers.errors import PacelineError

_FILES = ("ssl_certfile", "ssl_keyfile")


def tls_options(http: Mapping[str, Any], here: bool) -> dict[str, str]:
    """Those among Serve's `http_options`. The files are checked if the proxy will run `here`."""
    if http.get("ssl_ca_certs"):
        raise PacelineError("ssl_ca_certs is set, but Serve never asks a client for a certificate")
    files = {name: str(http[name]) for name in _FILES if http.get(name) is not None}
    if len(files) == 1:
        raise PacelineError("ssl_certfile and ssl_keyfile must be given together")
    if files and here:
        files = {name: os.path.abspath(os.path.expanduser(path)) for name, path in files.items()}
        certificate, key = files.values()
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key, http.get("ssl_keyfile_password") or "")
        except ssl.SSLError:
            raise PacelineError(
                f"{certificate} and {key} must be a PEM certificate and its key, with no password"
            ) from None
        except OSError as error:
            raise PacelineError(f"cannot read {certificate} or {key}: {error.strerror}") from None
    return files
