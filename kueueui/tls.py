"""TLS verification equivalent to kubectl's."""

import ssl


def create_tls_context(ca_file: str | None = None, *, verify: bool = True) -> ssl.SSLContext:
    """Create a client context that trusts `ca_file`, or the system's CAs, without RFC 5280's strict profile.

    Python and urllib3 default to VERIFY_X509_STRICT, which rejects a certificate without an Authority Key Identifier.
    Go accepts one, and older managed clusters have them.
    """
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
