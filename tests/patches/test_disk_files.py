"""The format of the cache files, and their folder's budget."""

import io

import pytest
from disk_support import write_rows

from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.disk import file_format
from fixserve_patches.shared.disk.allowance import WriteAllowance
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.folder import Folder

VERSION_1 = bytes.fromhex(
    "737461746507000000000000007b2261223a20317d050000000000000008"
    "00000008000000fbd293a3dee2c18f010000006669787365727665"
)


def test_a_file_of_version_1_opens_and_no_changed_bit_passes():
    label = file_format.read_label(file := io.BytesIO(VERSION_1))
    assert (label.tokens, label.facts) == (pack([7]), {"a": 1})
    assert file_format.read_state(file, label) == b"state"
    for bit in range(8 * len(VERSION_1)):
        (data := bytearray(VERSION_1))[bit // 8] ^= 1 << bit % 8
        with pytest.raises(file_format.DamagedFileError):
            file_format.read_state(io.BytesIO(data), file_format.read_label(io.BytesIO(data)))


def name_of(cache_files, token):
    return next((m.name for m in cache_files.matches(pack([token]), "rows") if m.shared), None)


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("FIXSERVE_CACHE_DIR", str(tmp_path))
    cache_files = CacheFiles(
        folder := Folder(35_000), "0" * 32, "toy.disk-cache", {}, WriteAllowance()
    )
    for token in range(3):
        write_rows(cache_files, pack([token]), bytes(10_000))
        folder.mark_used([name_of(cache_files, token)])
    (folder.path / "notes.txt").write_bytes(bytes(50_000))
    folder.mark_used([name_of(cache_files, 0)])
    write_rows(cache_files, pack([3]), bytes(10_000))
    with pytest.raises(OSError, match="too small"):
        write_rows(cache_files, pack([4]), bytes(40_000))
    held = [t for t in range(5) if name_of(cache_files, t)]
    assert held == [0, 2, 3]
    folder.clear()
    assert [path.name for path in folder.path.iterdir()] == ["notes.txt"]
