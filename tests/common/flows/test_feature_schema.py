import runpy


def test_features_page_matches_schema(pytestconfig):
    docs_directory = pytestconfig.rootpath / "docs"
    expected = runpy.run_path(str(docs_directory / "make_features.py"))["render_page"]()
    assert (docs_directory / "features.md").read_text("utf-8") == expected, (
        "run: python -m docs.make_features > docs/features.md"
    )
