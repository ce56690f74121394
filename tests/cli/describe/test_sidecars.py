import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal import RequestError
from foveal.cli.describe.sidecars import Sidecars

ENDINGS = st.lists(st.sampled_from([".gif", ".bmp", ".pdf", ".tif", ".mov", ".page-1"]), max_size=2)
NAMES = st.builds(
    lambda middle, last: "/nowhere/b" + "".join(middle) + last,
    ENDINGS,
    st.sampled_from([".gif", ".bmp", ".pdf", ".tif", ".mov", ".mp4"]),
)


@settings(max_examples=2000, deadline=None)
@given(st.sets(NAMES, max_size=12), st.booleans())
def test_no_two_items_get_one_name(names, tiffs_have_pages):
    sidecars = Sidecars(names, may_overwrite=False)
    documents = (".pdf", ".tif") if tiffs_have_pages else ".pdf"
    paths = [sidecars._path(name, 1 if name.endswith(documents) else None) for name in names]
    assert len(set(paths)) == len(names)


@pytest.mark.parametrize("may_overwrite", [False, True])
def test_two_names_for_one_file_are_reported(tmp_path, may_overwrite):
    """A hard link stands in for a disk that ignores letter case."""
    first, second = str(tmp_path / "B.gif"), str(tmp_path / "b.bmp")
    sidecars = Sidecars([first, second], may_overwrite)
    sidecars.write(first, None, "One.")
    (tmp_path / "b.txt").hardlink_to(tmp_path / "B.txt")
    assert sidecars.is_wanted(second, None)
    with pytest.raises(RequestError, match=r"already holds the answer about B\.gif"):
        sidecars.write(second, None, "Two.")
    assert (tmp_path / "b.txt").read_text() == "One.\n"
