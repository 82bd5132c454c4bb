"""What the caches know of the requests behind a state, and the bounds on remembering it."""

from disk_support import write_rows

from fixserve_patches.llama_server.fixes.adapter_cache import _History, _Sent
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.disk.allowance import WriteAllowance
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.folder import Folder
from fixserve_patches.shared.disk.running_prompts import RunningPrompts


def test_a_reply_is_saved_only_if_no_private_request_can_have_written_it():
    running = RunningPrompts()
    assert not running.may_save(pack([1, 2]))
    running.add(pack([1, 2, 3]), may_be_saved=True)
    assert running.may_save(pack([1, 2, 3, 9]))
    assert not running.may_save(pack([1, 2, 4]))
    assert not running.may_save(pack([1, 2, 3]), media="another image")
    running.add(pack([1, 2, 3]), may_be_saved=False)
    assert running.may_save(pack([1, 2, 3]))
    assert not running.may_save(pack([1, 2, 3, 9]))


def test_a_server_that_is_never_idle_does_not_save_a_private_reply_that_it_has_forgotten():
    running = RunningPrompts()
    running.add(pack([1]), may_be_saved=False)
    for _ in range(2000):
        running.add(pack([1]), may_be_saved=True)
    assert not running.may_save(pack([1, 9]))
    running.clear()
    running.add(pack([1]), may_be_saved=True)
    assert running.may_save(pack([1, 9]))


def test_the_label_of_a_removed_file_is_forgotten(tmp_path, monkeypatch):
    monkeypatch.setenv("FIXSERVE_CACHE_DIR", str(tmp_path))
    cache_files = CacheFiles(
        folder := Folder(10**6), "0" * 32, "toy.disk-cache", {}, WriteAllowance()
    )
    write_rows(cache_files, pack([1, 2]), b"state")
    (match,) = cache_files.matches(pack([1, 3]), "rows")
    assert cache_files.labels.get(match.name)
    folder.remove(match.name)
    assert (cache_files.matches(pack([1, 3]), "rows"), cache_files.labels.get(match.name)) == (
        [],
        None,
    )


def test_a_long_conversation_does_not_push_another_adapters_prompt_out_of_the_history():
    def sent(scale, tokens):
        return _Sent(frozenset({(0, scale)}), pack(tokens), True, len(tokens))

    history = _History(most_tokens=5000)
    history.add(sent(0.5, [7] * 200))
    for turn in range(1, 100):
        history.add(sent(1.0, [*range(1000 + 10 * turn), 1, 2]))
    assert history.may_load_another(sent(1.0, [7] * 200), in_parts=False)
    # The first turn counts as stored too, although later ones have taken its place.
    assert history.may_load_another(sent(0.5, [*range(300)]), in_parts=False)
    assert not history.may_load_another(sent(0.5, [*range(100)]), in_parts=False)
