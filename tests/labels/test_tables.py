import pytest

from pmam_plugin.labels.tables import as_text, from_text, open_table


@pytest.mark.parametrize("name", ["-0Gj8-vB1q4_30_40.wav", "--4gqARaEJE_0_10", "-a b/é.flac", "Dog", "'quoted'"])
def test_plain_names_are_written_as_they_are(name):
    assert as_text(name) == name == from_text(f"'{name}" if name.startswith("-") else name)


@pytest.mark.parametrize(
    "name", ["=1+1", "+1", "@risk", "-2+3", "-A1", "-2-3", "-SUM(A1).wav", "-a|b!c.wav", "'-a.wav"]
)
def test_names_that_could_run_as_formulas_stay_text_and_read_back(name):
    assert as_text(name) == f"'{name}"
    assert from_text(as_text(name)) == name


def test_a_header_is_found_under_a_title_and_its_other_cells_are_kept(tmp_path):
    (tmp_path / "t").write_text("Scores\n\nStart (s);End (s);Alarm bell;'=x\n0;1;0,5;1\n")
    table = open_table(tmp_path / "t", ["onset", "offset"])
    assert (table.columns, table.header[2:]) == ({"onset": 0, "offset": 1}, ["Alarm bell", "=x"])
    assert (table.delimiter, table.header_line, table.body) == (";", 3, ["0;1;0,5;1\n"])
