"""Certificates for loopback, from an authority made on the spot."""

import trustme


def certificates(folder, host="127.0.0.1"):
    """The environment that gives Ray TLS."""
    folder.mkdir(exist_ok=True)
    authority = trustme.CA()
    issued = authority.issue_cert(host, "localhost")
    pems = {
        "RAY_TLS_CA_CERT": authority.cert_pem,
        "RAY_TLS_SERVER_CERT": issued.cert_chain_pems[0],
        "RAY_TLS_SERVER_KEY": issued.private_key_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(folder / name)
    return {"RAY_USE_TLS": "1"} | {name: str(folder / name) for name in pems}
