import pytest
from models import PARITY

from lowering import LoweringError
from lowering.tools.viewer.formats import write_view
from lowering.tools.viewer.viewed_model import open_subject


@pytest.mark.parametrize("suffix", [".html", ".svg", ".dot", ".graphml"])
def test_only_the_viewer_s_own_unchanged_file_is_replaced_without_force(tmp_path, suffix):
    subject, out = open_subject(str(PARITY / "riftco-small")), tmp_path / f"mine{suffix}"
    write_view(subject, out)
    write_view(subject, out)
    written = out.read_bytes()
    for mine in (b"", b"mine", b" " + written):
        out.write_bytes(mine)
        with pytest.raises(LoweringError, match="pass --force"):
            write_view(subject, out)
        assert out.read_bytes() == mine
    write_view(subject, out, force=True)
    assert len(out.read_bytes()) == len(written)
    assert list(tmp_path.iterdir()) == [out]
