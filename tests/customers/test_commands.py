"""`holdback customer` keeps the file of keys and the secrets."""

import contextlib
import datetime
import sqlite3
import stat
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

import holdback
from holdback import InputError
from holdback.guarding.keys import Customer, Keys
from holdback.guarding.keys_editing import names_to_trace, record_copy
from holdback.guarding.secret_files import mark_secret
from holdback.guarding.usage import Usage, today

BY_HAND = """\
# Our customers.
format_version = 1

# Signed in March.
[acme]
key = "acme-0123456789abcdef"  # sent by post
quota = 5_000  # the trial
adapters = ["support"]

# Pays late.
["Müller AG"]
key = "mueller-0123456789abcdef"
quota = 200_000
"""
COMMENTS = ("# Our customers.", "# Signed in March.\n[acme]", "# sent by post", "# the trial", '# Pays late.\n["M')
SECRET = "a secret of enough characters"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_add_prints_a_key_that_works_and_nothing_else(command, keys):
    done = command("customer add acme --keys keys.toml")
    assert done.code == 0
    assert Keys(keys).owner_of(done.out.strip().encode()) == Customer("acme", 1_000_000, frozenset())
    assert done.out.strip() not in done.err + command("customer list").out


def test_the_keys_and_the_secrets_are_for_their_owner_alone(keys, tmp_path):
    holdback.customer_add("acme", keys=keys)
    folder = tmp_path / "keys.toml.secrets"
    files = [folder / name for name in ("mark", "noise", "upstream")]
    assert (mode(folder), {mode(path) for path in [keys, *files]}) == (0o700, {0o600})
    assert len({path.read_text() for path in files}) == 3
    assert (folder / ".gitignore").read_text() == "*\n"


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o640, 0o640)])
def test_only_a_group_that_was_chosen_keeps_reading_the_keys(keys, before, after, caplog):
    keys.write_text(BY_HAND)
    keys.chmod(before)
    holdback.customer_revoke("acme", keys=keys)
    assert mode(keys) == after
    assert ("keeps the old keys" in caplog.text) == (before != after)


def test_a_secret_is_never_overwritten_and_another_in_the_environment_is_refused(keys, tmp_path, monkeypatch):
    holdback.customer_add("acme", keys=keys)
    made = mark_secret(keys)
    monkeypatch.setenv("HOLDBACK_MARK_KEY", SECRET)
    holdback.customer_add("beta", keys=keys)
    with pytest.raises(InputError, match="is not the secret in"):
        mark_secret(keys)
    monkeypatch.delenv("HOLDBACK_MARK_KEY")
    monkeypatch.chdir(tmp_path)
    assert mark_secret(keys) == mark_secret(None) == made


def test_an_owner_who_has_a_secret_gets_no_second_one(keys, monkeypatch):
    monkeypatch.setenv("HOLDBACK_MARK_KEY", SECRET)
    holdback.customer_add("acme", keys=keys)
    monkeypatch.delenv("HOLDBACK_MARK_KEY")
    assert mark_secret(keys) == SECRET


def test_a_missing_or_damaged_secret_is_refused_and_not_replaced(keys, tmp_path):
    with pytest.raises(InputError, match="holdback customer add"):
        mark_secret(keys)
    holdback.customer_add("acme", keys=keys)
    (tmp_path / "keys.toml.secrets" / "mark").write_text("")
    holdback.customer_add("beta", keys=keys)
    with pytest.raises(InputError, match="Restore it"):
        mark_secret(keys)


def test_keys_that_came_without_their_secrets_get_no_new_ones(keys, tmp_path, monkeypatch):
    record_copy(keys, "acme", tmp_path / "for-acme", SECRET)
    with pytest.raises(InputError, match="Restore that folder"):
        holdback.customer_add("beta", keys=keys)
    assert not (tmp_path / "keys.toml.secrets").exists()
    monkeypatch.setenv("HOLDBACK_MARK_KEY", SECRET)
    holdback.customer_add("beta", keys=keys)
    monkeypatch.delenv("HOLDBACK_MARK_KEY")
    assert names_to_trace(keys, mark_secret(keys)) == ["acme", "beta"]


@pytest.mark.parametrize("name", ["keys.toml", "our keys [1].toml"])
def test_git_does_not_see_the_keys_beside_holdback_toml(tmp_path, name):
    def git(*words):
        return subprocess.run(["git", *words], cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    git("init")
    (tmp_path / ".gitignore").write_text("*.log")
    for other in ("holdback.toml", "run.log", f"{name}.usage"):
        (tmp_path / other).touch()
    for customer in ("acme", "beta"):
        holdback.customer_add(customer, keys=tmp_path / name)
    assert git("ls-files", "--others", "--exclude-standard").split() == [".gitignore", "holdback.toml"]
    assert (tmp_path / ".gitignore").read_text().count("lock") == 1


def test_every_change_keeps_the_comments_beside_their_tables(keys, tmp_path, monkeypatch):
    monkeypatch.setenv("HOLDBACK_MARK_KEY", SECRET)
    keys.write_text(BY_HAND)
    changes = [
        lambda: holdback.customer_rotate("acme", keys=keys),
        lambda: holdback.customer_set("acme", keys=keys, quota=9000, monthly_quota=100),
        lambda: record_copy(keys, "acme", tmp_path / "first", SECRET),
        lambda: holdback.customer_add("beta", keys=keys),
        lambda: holdback.customer_revoke("acme", keys=keys),
        lambda: record_copy(keys, "acme", tmp_path / "second", SECRET),
        lambda: holdback.customer_set("acme", keys=keys, no_quota=True),
        lambda: holdback.customer_add("acme", keys=keys),
    ]
    for change in changes:
        change()
        assert [comment for comment in COMMENTS if comment not in keys.read_text()] == []
    tables = tomllib.loads(keys.read_text())
    assert tables["Müller AG"] == tomllib.loads(BY_HAND)["Müller AG"]
    assert set(tables["acme"]) == {"key", "adapters", "monthly_quota", "copies"}


@pytest.mark.parametrize(
    "text",
    [
        'ann = {key = "ann-0123456789abcdef", quota = 1}',
        'ann.key = "ann-0123456789abcdef"\nann.quota = 1',
        '\ufeff[ann]\r\nkey = "ann-0123456789abcdef"\r\nquota = 1',
    ],
    ids=["inline", "dotted", "from Windows"],
)
def test_any_way_of_writing_a_table_can_be_changed(keys, tmp_path, text):
    keys.write_bytes(text.encode())
    key = holdback.customer_add("bob", keys=keys)
    record_copy(keys, "ann", tmp_path, SECRET)
    holdback.customer_revoke("ann", keys=keys)
    ann, bob = Keys(keys).records
    assert (ann.revoked, ann.quota, len(ann.copies), Keys(keys).owner_of(key.encode())) == (today(), 1, 1, bob)
    assert "ann-0123" not in keys.read_text()


@pytest.mark.parametrize("name", ['a"]\\[b', "a.b", "<b>[red]é", "# 株式会社"])
def test_a_name_stays_text(command, keys, name):
    key = holdback.customer_add(name, keys=keys)
    assert Keys(keys).owner_of(key.encode()).name == name
    assert name in command("customer list").out


def test_customers_who_are_added_at_once_are_all_kept(keys):
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda number: holdback.customer_add(f"c{number}", keys=keys), range(8)))
    assert [Keys(keys).key_of(f"c{number}") for number in range(8)] == made


def test_a_link_to_the_keys_stays_a_link(keys, tmp_path):
    (tmp_path / "real.toml").write_text(BY_HAND)
    keys.symlink_to("real.toml")
    holdback.customer_revoke("acme", keys=keys)
    assert (keys.is_symlink(), Keys(tmp_path / "real.toml").key_of("acme")) == (True, None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("add acme", "customer rotate acme"),
        ("add 'Mu\u0308ller AG'", "accents"),
        ("add ' acme'", "no space"),
        ("add format_version", "cannot be a customer"),
        ("add beta --quota -1", "whole number"),
        ("add beta --quota 1 --no-quota", "contradicts"),
        ("set acme", "No limit is given"),
        ("rotate nobody", "has no customer nobody"),
        ("revoke acme --keys absent.toml", "no file of keys"),
        ("add beta --keys .", "no file of keys"),
        ("list --usage absent", "no usage file"),
    ],
)
def test_a_mistake_changes_nothing(command, keys, line, message):
    keys.write_text(BY_HAND)
    done = command(f"customer {line}")
    assert (done.code, message in done.err, done.out, keys.read_text()) == (2, True, "", BY_HAND)


def test_another_kind_of_file_is_left_alone(keys, tmp_path):
    keys.write_text('[project]\nname = "mine"\n')
    with pytest.raises(InputError, match="unknown field"):
        holdback.customer_add("acme", keys=keys)
    assert (keys.read_text(), (tmp_path / "keys.toml.secrets").exists()) == ('[project]\nname = "mine"\n', False)


def test_a_revoked_customer_stays_on_record_with_their_copies(command, keys, tmp_path):
    key = holdback.customer_add("acme", keys=keys)
    secret = mark_secret(keys)
    for name in ("acme", "acme", "on-site"):
        record_copy(keys, name, tmp_path / name, secret)
    holdback.customer_revoke("acme", keys=keys)

    assert (Keys(keys).customers, key in keys.read_text()) == ([], False)
    assert names_to_trace(keys, secret) == ["acme", "on-site"]
    assert [each.copies for each in holdback.customer_list(keys=keys)] == [
        (str(tmp_path / "acme"),),
        (str(tmp_path / "on-site"),),
    ]
    assert f"revoked {today()}" in command("customer list").out
    assert command("customer rotate acme").code == 2
    with pytest.raises(InputError, match="another secret"):
        names_to_trace(keys, SECRET)


def test_only_quotas_for_all_time_bound_what_the_keys_allow(keys, tmp_path):
    holdback.customer_add("acme", keys=keys, quota=100, monthly_quota=1)
    holdback.customer_add("beta", keys=keys, quota=20)
    record_copy(keys, "on-site", tmp_path, SECRET)
    holdback.customer_revoke("beta", keys=keys)
    holdback.customer_revoke("on-site", keys=keys)
    assert Keys(keys).tokens_allowed == 120
    holdback.customer_add("monthly", keys=keys, monthly_quota=1)
    assert Keys(keys).tokens_allowed is None
    holdback.customer_revoke("monthly", keys=keys)
    assert Keys(keys).tokens_allowed is None


def test_a_quota_cannot_be_set_below_what_was_spent(keys, tmp_path):
    holdback.customer_add("acme", keys=keys)
    with contextlib.closing(Usage(tmp_path / "keys.toml.usage")) as usage:
        usage.charge(Keys(keys).customers[0], 500)
    with pytest.raises(InputError, match="has spent 500"):
        holdback.customer_set("acme", keys=keys, quota=499)
    holdback.customer_revoke("acme", keys=keys)
    with pytest.raises(InputError, match="has spent 500"):
        holdback.customer_add("acme", keys=keys, quota=499)


def test_keys_and_usage_of_the_first_format_open_whole(command, keys, tmp_path):
    keys.write_text(BY_HAND)
    with contextlib.closing(sqlite3.connect(tmp_path / "keys.toml.usage")) as database:
        database.executescript(
            f"PRAGMA application_id = {int.from_bytes(b'HBus')}; PRAGMA user_version = 1; PRAGMA journal_mode = WAL;"
            "CREATE TABLE spent (name TEXT PRIMARY KEY, tokens INTEGER NOT NULL);"
            "INSERT INTO spent VALUES ('acme', 4000), ('Müller AG', 7);"
        )
    acme = Keys(keys).owner_of(b"acme-0123456789abcdef")
    assert acme == Customer("acme", 5000, frozenset({"support"}))
    with contextlib.closing(Usage(tmp_path / "keys.toml.usage")) as usage:
        usage.charge(acme, 30, today() - datetime.timedelta(days=40))
        usage.charge(acme, 600)

    counts = [(each.spent, each.spent_this_month, each.left) for each in holdback.customer_list(keys=keys)]
    assert counts == [(4630, 600, 370), (7, 0, 199_993)]
    lines = [line.split() for line in command("customer list --days 7").out.splitlines()]
    assert lines[1] == ["acme", "active", "5,000", "4,630", "no", "limit", "600", "370"]
    assert lines[-2:] == [["Customer", "Day", "Tokens"], ["acme", str(today()), "600"]]
