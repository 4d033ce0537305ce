import subprocess
import sys

import pytest

from saledge.compiler import cache
from saledge.core.errors import BackendError

BUILD_SLOWLY = """
import sys, time
from saledge.compiler import cache

def build():
    print("built")
    time.sleep(0.5)
    return b"plan"

print("ready", flush=True)
sys.stdin.readline()
print(cache.load_or_build("entry", build, bytes.decode))
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SALEDGE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fail_build():
    raise AssertionError("the cached entry should have been used")


def test_an_entry_is_built_once():
    assert cache.load_or_build("entry", lambda: b"plan", bytes.decode) == "plan"
    assert cache.load_or_build("entry", fail_build, bytes.decode) == "plan"


@pytest.mark.parametrize("corrupt", [lambda data: data[:-1], lambda data: b"", bytes.swapcase])
def test_corrupt_entry_is_rebuilt(cache_directory, corrupt):
    cache.write_entry("entry", b"old plan")
    (cache_directory / "entry").write_bytes(corrupt((cache_directory / "entry").read_bytes()))
    assert cache.load_or_build("entry", lambda: b"new", bytes.decode) == "new"
    assert cache.read_entry("entry") == b"new"


def test_an_entry_that_no_longer_loads_is_rebuilt_once():
    def load(data):
        if data != b"new":
            raise BackendError("another version")
        return data

    cache.write_entry("entry", b"old")
    with pytest.raises(BackendError):
        cache.load_or_build("entry", lambda: b"also bad", load)
    assert cache.load_or_build("entry", lambda: b"new", load) == b"new"


def test_a_failed_build_leaves_no_entry_and_no_lock_held():
    with pytest.raises(AssertionError):
        cache.load_or_build("entry", fail_build, bytes)
    assert cache.load_or_build("entry", lambda: b"plan", bytes) == b"plan"


def test_of_two_processes_one_builds_and_both_get_the_engine():
    command = [sys.executable, "-c", BUILD_SLOWLY]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as two:
        assert one.stdout.readline() == two.stdout.readline() == "ready\n"
        one.stdin.close(), two.stdin.close()
        assert sorted([one.stdout.read(), two.stdout.read()]) == ["built\nplan\n", "plan\n"]


def test_a_home_that_cannot_be_written_only_warns(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, which stops root too")
    monkeypatch.delenv("SALEDGE_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.warns(UserWarning, match="set SALEDGE_CACHE"):
        assert cache.load_or_build("entry", lambda: b"plan", bytes) == b"plan"


def test_key_depends_on_part_boundaries():
    assert cache.compute_key("ab", "c") != cache.compute_key("a", "bc")


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms have their own conventions")
def test_the_default_directory_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("SALEDGE_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.get_cache_directory() == tmp_path / "xdg" / "saledge"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.get_cache_directory() == tmp_path / ".cache" / "saledge"


@pytest.mark.skipif(sys.platform != "linux", reason="needs the password database")
def test_a_user_without_a_home_directory_has_a_cache_directory(monkeypatch):
    for name in ("SALEDGE_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert cache.get_cache_directory().name == "saledge"
