import polars as pl
import pytest

from common.text import FORMULA_PATTERN, escape_formula


@pytest.mark.parametrize("text", ["=1", "+1", "-1", "@A1", "\tx", "\rx", "  =1", "＝1"])
def test_escape_formula_prefixes_formula(text):
    assert escape_formula(text) == f"'{text}"
    assert pl.Series([text]).str.contains(FORMULA_PATTERN).all()


@pytest.mark.parametrize("text", ["", "benign", "a=1", " dos", "'=1"])
def test_escape_formula_keeps_plain_text(text):
    assert escape_formula(text) == text
    assert not pl.Series([text]).str.contains(FORMULA_PATTERN).any()
