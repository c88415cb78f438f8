import pytest

from pinfold.gateway.settings import SettingsError, load_settings, user_file, user_settings

CONFIG = """\
port = 1001
window = 2048
host = "127.0.0.2"

[profiles.tight]
policy = "agentic"
budget = 900

[[pins]]
kind = "policy"
text = \"\"\"
Süße Grüße.
Two lines.\"\"\"
expires_at = 2031-01-01T00:00:00Z
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pinfold.toml"


def test_a_flag_outranks_a_variable_which_outranks_the_file(config, monkeypatch):
    config.write_text(CONFIG, encoding="utf-8")
    for name, value in {"PORT": "1002", "WINDOW": "4096", "HOST": "", "ALLOWED_HOSTS": "a.test, b.test"}.items():
        monkeypatch.setenv(f"PINFOLD_{name}", value)
    settings = load_settings(port=1003, window=None)
    assert (settings.port, settings.window, settings.host) == (1003, 4096, "127.0.0.2")
    assert settings.allowed_hosts == ["a.test", "b.test"]


def test_a_profile_starts_from_the_built_in_one_of_its_policy(config):
    config.write_text(CONFIG, encoding="utf-8")
    profiles = load_settings().profiles
    assert profiles["tight"] == profiles["agentic"].model_copy(update={"budget": 900})


def test_a_file_saved_on_windows_reads_the_same(config):
    config.write_text(CONFIG, encoding="utf-8")
    clean = load_settings()
    config.write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    assert load_settings() == clean
    assert clean.configured_pins[0].text == "Süße Grüße.\nTwo lines."


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (CONFIG.encode("utf-16"), "not UTF-8"),
        (b"port = 80 80", "line 1"),
        (b"prot = 1", "prot: there is no such setting"),
        (b'profile = "fast"', "no profile 'fast'"),
        (b'upstream = "localhost:8000"', "upstream: it must be a URL"),
        (b'database = "mysql://me:hunter2@db/x"', "SQLite file or a PostgreSQL"),
        (b'upstream = "http://me:hunter2@gpu/v1"', "no password"),
        (b'[[pins]]\nkind = "policy"\ntext = "x"\nport = 1', "Move `port` to the top of the file"),
        (b'[profiles.tight]\nupstream = "http://hunter2"', "Move `upstream` to the top of the file"),
        (b'[[pins]]\nkind = "law"\ntext = "x"', "pins.0.kind"),
        (b'[[pins]]\nkind = "policy"\ntext = "x"\nguard = {tool = "a", allow = {type = 3}}', "not a JSON Schema"),
    ],
)
def test_a_bad_file_names_the_cause_and_repeats_no_secret(config, content, named):
    config.write_bytes(content)
    with pytest.raises(SettingsError, match=named) as refusal:
        load_settings()
    assert "hunter2" not in str(refusal.value)


def test_the_users_settings_come_from_their_own_file_and_never_from_the_folders(config, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    user_file().parent.mkdir(parents=True)
    user_file().write_text('port = 1\nworkers = 3\n[profiles.mine]\n[[pins]]\nkind = "policy"\ntext = "Mine."')
    assert load_settings().port == 1
    config.write_text(CONFIG, encoding="utf-8")
    assert (user_settings().port, load_settings().port, load_settings().workers) == (1, 1001, 1)
    both = user_settings(config)
    assert (both.port, both.workers, len(both.configured_pins)) == (1001, 3, 2)
    assert {"mine", "tight"} <= set(both.profiles)


def test_a_named_file_must_exist(config):
    with pytest.raises(SettingsError, match="No such file"):
        load_settings(config)


@pytest.mark.parametrize("typed", ["http://gpu:8000", "http://gpu:8000/", "http://gpu:8000/v1/", " http://gpu:8000/v1"])
def test_an_upstream_may_be_typed_loosely(config, typed):
    assert load_settings(upstream=typed).upstream == "http://gpu:8000/v1"
