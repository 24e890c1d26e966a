"""Where the single binary starts."""

import os
import sys

from shunt_trio.cli import main

# The bundled OpenSSL looks for certificates where the build machine keeps them.
CA_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch, NixOS
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora, RHEL
    "/etc/ssl/ca-bundle.pem",  # openSUSE
    "/etc/ssl/cert.pem",
)

bundle = next((path for path in CA_BUNDLES if os.access(path, os.R_OK)), None)
if bundle and "SSL_CERT_FILE" not in os.environ:
    # Past `os.environ`, so that OpenSSL sees it but shunt.env still wins and `claude` is spared.
    os.putenv("SSL_CERT_FILE", bundle)

sys.exit(main())
