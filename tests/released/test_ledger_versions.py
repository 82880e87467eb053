"""Version 2 of the ledger, in the archive that a backup now is."""

import shutil

import pytest

import semiopen
from support.paths import TESTS

SAMPLES = TESTS / "vectors/ledger-v2"


def test_a_brokers_backup_gives_back_its_usage(tmp_path):
    (passphrase := tmp_path / "passphrase").write_text("sample")
    with pytest.warns(semiopen.SemiOpenWarning, match="Licences restored: 1"):
        semiopen.KeyStore(tmp_path / "home").restore(
            SAMPLES / "backup.zip", backup_passphrase_file=passphrase
        )
    (usage,) = semiopen.Licensing(tmp_path / "home", passphrase_file=passphrase).usage()
    # One enclave used 42 tokens and stopped. Another took a lease, which counts as lost once over.
    assert (usage.customer, usage.used_tokens, usage.tokens_left) == ("Café Ltd", 42, 899_958)
    assert usage.leased_tokens + usage.lost_tokens == 100_000


def test_a_home_remembers_that_its_ledger_is_elsewhere(tmp_path):
    shutil.copy(SAMPLES / "ledger-elsewhere.json", tmp_path)
    with pytest.raises(semiopen.LicenseError, match=r"postgresql://db\.example/ledger"):
        semiopen.Licensing(tmp_path).licenses()
