"""Which certificates a backend's TLS is checked against."""

import ssl
from pathlib import Path

import certifi

from pinfold.backends.connections import trusted_certificates

END = "-----END CERTIFICATE-----\n"


def test_certifis_authorities_are_trusted_unless_a_variable_names_others(monkeypatch, tmp_path):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    bundle = Path(certifi.where()).read_text()
    usual = trusted_certificates.__wrapped__()
    assert len(usual.get_ca_certs()) == bundle.count(END)

    (own := tmp_path / "own.pem").write_text(bundle.partition(END)[0] + END)
    monkeypatch.setenv("SSL_CERT_FILE", str(own))
    named = trusted_certificates.__wrapped__()
    assert len(named.get_ca_certs()) == 1
    assert all(each.check_hostname and each.verify_mode == ssl.CERT_REQUIRED for each in (usual, named))
