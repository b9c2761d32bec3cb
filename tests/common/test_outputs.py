import pytest

from icefall_stable.common.outputs import WRITTEN_LIST, Outputs, staging_folder
from icefall_stable.errors import UserError


def test_only_a_commands_own_unchanged_file_is_replaced(tmp_path):
    path = tmp_path / "a.txt"
    for text in ("first", "second"):
        Outputs("one").write_text(path, text)
    with pytest.raises(UserError, match="is not from `other`"):
        Outputs("other").write_text(path, "third")
    path.write_text("SECOND")
    with pytest.raises(UserError, match="has changed since `one` wrote it"), Outputs("one").path(path):
        pytest.fail("the work was begun")
    assert path.read_text() == "SECOND"
    Outputs("one").write_text(path, "SECOND")  # which loses nothing
    Outputs("other", overwrite=True).write_text(path, "third")
    assert path.read_text() == "third" and {one.name for one in tmp_path.iterdir()} == {"a.txt", WRITTEN_LIST}


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(UserError, match="exists"), Outputs("one").path(path := tmp_path / "a.txt") as partial:
        partial.write_text("ours")
        path.write_text("theirs")
    assert path.read_text() == "theirs"


def test_an_input_is_never_replaced_under_any_name(tmp_path):
    Outputs("one").write_text(path := tmp_path / "a.txt", "input")
    (tmp_path / "soft").symlink_to(path)
    (tmp_path / "hard").hardlink_to(path)
    for name in ("a.txt", "soft", "hard"):
        with pytest.raises(UserError, match="is an input"):
            Outputs("one", [tmp_path / "soft"], overwrite=True).write_text(tmp_path / name, "output")
    with pytest.raises(UserError, match="a folder or a device"):
        Outputs("one", overwrite=True).check(tmp_path)


def test_the_list_may_be_damaged_and_its_folder_moved(tmp_path):
    Outputs("one").write_text(tmp_path / "old/a.txt", "first")
    folder = (tmp_path / "old").rename(tmp_path / "new")
    (folder / WRITTEN_LIST).write_bytes(b'\xff\n7\n["one", "a.t\n' + (folder / WRITTEN_LIST).read_bytes())
    assert Outputs("one").own_files(folder) == [folder / "a.txt"]


def test_a_killed_runs_folder_is_removed_and_a_live_ones_is_not(tmp_path):
    (killed := tmp_path / ".partial-killed").mkdir()
    (killed / "large.onnx").touch()
    with staging_folder(tmp_path) as first, staging_folder(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert not list(tmp_path.iterdir())


def test_a_file_that_was_made_private_stays_so(tmp_path):
    Outputs("review").write_text(path := tmp_path / "review.html", "first")
    path.chmod(0o600)
    Outputs("review").write_text(path, "second")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("second", 0o600)
