from tests.support import family_table


def test_the_table_of_families_is_true():
    written = family_table.TABLE.search(family_table.PAGE.read_text("utf-8"))[0]
    assert written == family_table.table(), "Renew it with: python -m tests.support.family_table"
