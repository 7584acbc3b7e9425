import pytest
from models import PARITY

from lowering import LoweringError
from lowering.tools.viewer.formats import write_view
from lowering.tools.viewer.viewed_model import open_viewed_model


@pytest.mark.parametrize("suffix", [".html", ".svg", ".dot", ".graphml"])
def test_only_the_viewer_s_own_unchanged_file_is_replaced_without_force(tmp_path, suffix):
    viewed, out = open_viewed_model(str(PARITY / "riftco-small")), tmp_path / f"mine{suffix}"
    write_view(viewed, out)
    write_view(viewed, out)
    written = out.read_bytes()
    for mine in (b"", b"mine", b" " + written):
        out.write_bytes(mine)
        with pytest.raises(LoweringError, match="pass --force"):
            write_view(viewed, out)
        assert out.read_bytes() == mine
    write_view(viewed, out, force=True)
    assert len(out.read_bytes()) == len(written)
    assert list(tmp_path.iterdir()) == [out]
