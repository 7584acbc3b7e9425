import dataclasses
import json

import pytest
from models import drawn, save_checkpoint

import lowering
from lowering.readers.loading import open_source, source_weights
from lowering.weights.fingerprint import fingerprint

# As many heads as a head is wide, so that a transposed gate still fits.
LOOPED = lowering.Spec(
    architecture="iquestloopcoder",
    vocabulary_size=70,
    maximum_context=512,
    model_width=256,
    query_head_count=16,
    key_value_head_count=2,
    block_count=2,
    feed_forward_width=64,
    loop_count=2,
    loop_window=8,
)


@dataclasses.dataclass
class Model:
    """A Spec and its arrays, which tests change before saving or exporting them."""

    spec: lowering.Spec
    arrays: dict

    @staticmethod
    def random(**changes):
        spec = dataclasses.replace(LOOPED, **changes)
        return Model(spec, drawn(spec))

    def changed(self, arrays=(), **fields):
        return Model(dataclasses.replace(self.spec, **fields), self.arrays | dict(arrays))

    def save(self, folder):
        return save_checkpoint(folder, self.spec, self.arrays)


@pytest.fixture(scope="session")
def make_model():
    return Model.random


@pytest.fixture(scope="session")
def looped(make_model):
    return make_model()


@pytest.fixture(scope="session")
def looped_source(looped, tmp_path_factory):
    return looped.save(tmp_path_factory.mktemp("looped") / "source")


@pytest.fixture
def forge(tmp_path):
    """Export one model under the manifest of another, so that only numbers can tell."""

    def forged(wrong, source, *options):
        out = lowering.export(wrong.save(tmp_path / "wrong"), tmp_path / "forged", *options)
        opened, spec = open_source(source)
        manifest = json.loads((out / "lowering.json").read_text())
        manifest["spec"] = dataclasses.asdict(spec)
        manifest["source_fingerprint"] = fingerprint(source_weights(opened, spec))
        (out / "lowering.json").write_text(json.dumps(manifest))
        return out

    return forged
