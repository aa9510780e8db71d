"""The docs' tables of speeds come from the saved rows."""

import pytest

import tables


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_a_page_has_the_current_tables(page):
    text = page.read_text("utf-8")
    emptied = tables.MARKED_TABLE.sub(r"\1", text)
    assert emptied != text
    assert tables.with_current_tables(emptied) == text, "run `make tables`"
