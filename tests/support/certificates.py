"""Certificates for TLS on loopback."""

import trustme


def write_certificates(folder):
    """Writes ca.pem, and a .pem and a .key for `server`, `client` and an untrusted `stranger`."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, owner in (("server", authority), ("client", authority), ("stranger", trustme.CA())):
        issued = owner.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder
