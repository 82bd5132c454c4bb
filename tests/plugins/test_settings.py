import pytest
from support import write

from fixserve import FixserveError
from fixserve.host.settings import Settings, load_settings

FILE = 'disable = ["a", "b"]\nstrict = true\npenalty_window = 64\n'
FROM_FILE = Settings(disable=("a", "b"), strict=True, penalty_window=64)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    write(tmp_path / "fixserve.toml", FILE)
    variables = {"FIXSERVE_PENALTY_WINDOW": "-1", "FIXSERVE_DISABLE": "c, d", "FIXSERVE_STRICT": ""}
    settings = load_settings({"disable": ("e",), "only": (), "strict": None}, environ=variables)
    assert settings == Settings(disable=("e",), strict=True, penalty_window=-1)


def test_the_off_switch_beats_a_flag():
    assert load_settings({"disable": ("a",)}, environ={"FIXSERVE_DISABLE": "*"}).disable == ("*",)


def test_the_file_is_found_in_order(tmp_path):
    environ = {"XDG_CONFIG_HOME": str(tmp_path)}
    write(tmp_path / "fixserve/fixserve.toml", "penalty_window = 1")
    assert load_settings(environ=environ).penalty_window == 1
    write(tmp_path / "fixserve.toml", "penalty_window = 2")
    assert load_settings(environ=environ).penalty_window == 2
    environ["FIXSERVE_CONFIG"] = str(write(tmp_path / "c.toml", "penalty_window = 3"))
    assert load_settings(environ=environ).penalty_window == 3
    named = write(tmp_path / "d.toml", "penalty_window = 4")
    assert load_settings(config=named, environ=environ).penalty_window == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "fixserve.toml").write_bytes(FILE.replace("\n", newline).encode(encoding))
    assert load_settings(environ={}) == FROM_FILE


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"disabel = []", r"disabel in fixserve.toml\. Did you mean 'disable'"),
        (b"[server]", "The settings are only, disable"),
        (b"strict = 'maybe'", "must be true or false"),
        (b"penalty_window = 0", "-1 for the whole context"),
        (b"penalty_window = true", "-1 for the whole context"),
        (b"checkpoint_bytes = '1,5GB'", 'a size such as "2GB"'),
        (b"only = [1]", "a list of fix ids"),
        (b"\nonly = [", "not valid TOML"),
        (b"# caf\xe9", "not UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "fixserve.toml").write_bytes(content)
    with pytest.raises(FixserveError, match=message):
        load_settings()


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("2GB", 2 * 10**9), ("1.5 g", 15 * 10**8), ("512MiB", 2**29)]
)
def test_sizes(text, size):
    assert load_settings({"checkpoint_bytes": text}).checkpoint_bytes == size


def test_a_named_file_must_exist():
    with pytest.raises(FixserveError, match=r"Cannot read missing\.toml"):
        load_settings(config="missing.toml")


def test_only_a_near_miss_of_a_variable_is_an_error():
    assert load_settings(environ={"FIXSERVE_SERVICE_HOST": "x", "FIXSERVE_PORT": "1"}) == Settings()
    with pytest.raises(FixserveError, match="Did you mean FIXSERVE_DISABLE"):
        load_settings(environ={"FIXSERVE_DISABLED": "x"})


@pytest.mark.parametrize("settings", [Settings(), FROM_FILE])
def test_a_child_gets_the_same_settings_in_any_folder(tmp_path, settings):
    write(tmp_path / "fixserve.toml", "only = ['other']")
    assert load_settings(environ=settings.as_variables()) == settings
