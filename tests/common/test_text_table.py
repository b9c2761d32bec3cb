import pytest

from icefall_stable.common import text_table
from icefall_stable.common.text_table import TextTable
from icefall_stable.errors import UserError


def test_a_table_that_outgrows_its_memory_holds_what_a_dict_would(monkeypatch):
    monkeypatch.setattr(text_table, "_MEMORY_KB", 20)
    table, entries = TextTable(), {f"മരം {number}": f"'); {number}\0" * 9 for number in range(3000)} | {"1": "007"}
    table.update(dict.fromkeys(entries, "old"))
    table.update(entries)
    assert len(table) == len(entries) and {key: table.get(key) for key in entries} == entries
    assert table.get("മരം") is None


def test_a_full_disk_names_the_remedy():
    table = TextTable()
    table._database.execute("PRAGMA max_page_count = 5")
    with pytest.raises(UserError, match="Set TMPDIR"):
        table.update({str(number): "x" * 1000 for number in range(100)})


def test_a_saved_table_opens_only_whole_and_with_its_stamp(tmp_path):
    table, path = TextTable(), tmp_path / "what? 100% #1" / "table"
    table.update(entries := {str(number): f"മരം {number}" * 20 for number in range(500)})
    assert TextTable.open(path, "one") is None
    table.save(path, "one")
    saved = TextTable.open(path, "one")
    assert {key: saved.get(key) for key in entries} == entries and saved.get("500") is None
    assert TextTable.open(path, "two") is None and list(path.parent.iterdir()) == [path]

    in_use = TextTable.open(path, "one")
    path.write_bytes(path.read_bytes()[:5000])
    assert TextTable.open(path, "one") is None
    with pytest.raises(UserError, match="Delete it"):
        list(map(in_use.get, entries))
