"""The file of keys and the count of spent tokens."""

import sqlite3

import pytest

from holdback import InputError
from holdback.guarding.asgi import Refusal
from holdback.guarding.keys import Customer, Keys
from holdback.guarding.usage import Usage
from tests.deployment.deployed import ACME

KEYS = f'# Café\n["Müller AG"]\nkey = "{ACME}"\nquota = 200_000\nadapters = ["support"]\n'
CUSTOMER = Customer("Müller AG", 200_000, frozenset({"support"}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_keys_read_alike_however_they_were_saved(encoding, line_end, tmp_path):
    (path := tmp_path / "keys.toml").write_bytes(KEYS.replace("\n", line_end).encode(encoding))

    assert Keys(path).owner_of(ACME.encode()) == CUSTOMER


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_keys_in_another_encoding_are_refused_with_the_fix(encoding, tmp_path):
    (path := tmp_path / "keys.toml").write_bytes(KEYS.encode(encoding))

    with pytest.raises(InputError, match="Save it as UTF-8"):
        Keys(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no key"),
        (f"{ACME}\n", "not valid TOML at line 1"),
        (f'{ACME} = "acme"\n', "outside any named table"),
        (KEYS.replace("quota", "qouta"), "unknown field"),
        (KEYS.replace("200_000", "-1"), "not a whole number"),
        (KEYS.replace("200_000", "200.000"), "not a whole number"),
        (KEYS.replace("200_000", "200,000"), "not valid TOML at line 4"),
        (KEYS.replace(ACME, "short"), "not 16 to 256"),
        (KEYS.replace('["support"]', '"support"'), "not a list of names"),
        (KEYS + KEYS.replace("Müller", "Meier"), "have the same key"),
        ("format_version = 99\n" + KEYS, "Upgrade holdback"),
        ('format_version = "2"\n' + KEYS, "without quotes"),
        pytest.param("#" * 5 * 2**20, "too large", id="large"),
    ],
)
def test_a_bad_file_of_keys_is_refused_without_showing_one(text, message, tmp_path):
    (path := tmp_path / "keys.toml").write_text(text, encoding="utf-8")

    with pytest.raises(InputError, match=message) as raised:
        Keys(path)

    assert ACME not in str(raised.value)


def test_two_servers_share_one_quota(tmp_path):
    first, second = Usage(tmp_path / "usage"), Usage(tmp_path / "usage")

    with pytest.raises(Refusal, match="has 200,000 tokens left"):
        first.charge(CUSTOMER, 200_001)
    first.charge(CUSTOMER, 150_000)
    with pytest.raises(Refusal, match="has 50,000 tokens left"):
        second.charge(CUSTOMER, 50_001)
    second.charge(CUSTOMER, 50_000)

    assert first.left(CUSTOMER) == 0
    assert first.left(Customer(CUSTOMER.name, 300_000, None)) == 100_000


def test_a_usage_file_that_cannot_be_read_never_resets_the_counts(tmp_path):
    (tmp_path / "damaged").write_bytes(b"x" * 5000)
    sqlite3.connect(tmp_path / "foreign").execute("CREATE TABLE orders (id)")
    Usage(tmp_path / "newer").close()
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 99")

    for name, message in {"damaged": "cannot be used", "foreign": "another program", "newer": "Upgrade"}.items():
        with pytest.raises(InputError, match=message):
            Usage(tmp_path / name)
