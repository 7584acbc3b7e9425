"""What our runtime does to the process that it is in, and to that process's children."""

import os
import shutil
import subprocess
import sys

import pytest
from models import LOOPED

import lowering

FORKING = """
import os, shutil, sys, numpy as np, lowering
folder, threads = sys.argv[1], int(sys.argv[2])
session = lowering.Session(folder, threads=threads)
spec = lowering.Spec(**session.engine.manifest.spec)
trainer = lowering.Trainer(spec, random_weights=0, threads=threads)
sequence, wanted = session.sequence(), session.logits([range(60)])[0]
sequence.feed(range(40))
loss = trainer.gradients([[1, 2]], [[2, 3]])[0]
for uses in (True, False, "with the folder gone"):
    if uses == "with the folder gone":
        shutil.rmtree(folder)
    if not (child := os.fork()):
        if uses:
            np.testing.assert_allclose(sequence.feed([40]), wanted[40], atol=1e-4)
            np.testing.assert_allclose(session.logits([range(60)])[0], wanted, atol=1e-4)
            assert trainer.step([[1, 2]], [[2, 3]]) == loss
        del session, sequence, trainer
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
np.testing.assert_allclose(sequence.feed([40]), wanted[40], atol=1e-4)
"""


def python(script, *arguments, **variables):
    """Run a script in a process group of its own, so that one that hangs leaves nothing behind."""
    unset = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = ["timeout", "60", sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, env=unset | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("threads", [1, 3])
def test_a_forked_worker_uses_its_parent_s_session_and_exits(exported, tmp_path, threads):
    python(FORKING, shutil.copytree(exported(LOOPED), tmp_path / "out"), threads)


def test_a_forked_worker_finishes_its_parent_s_drafted_reply(talker, tmp_path):
    script = """
import os, sys, lowering
from lowering.runtime.draft_ledger import Costs
Costs.in_steps, Costs.guess = lambda *_: 0.01, 0.01  # so that it always drafts
session = lowering.Session(sys.argv[1], threads=2, draft=sys.argv[1])
wanted = session.generate("a", 90, 1, seed=0, guess=False)
stream = session.stream("a", 90, 1, seed=0)
start, child = "".join(next(stream) for _ in range(10)), os.fork()
assert start + "".join(stream) == wanted
assert not child or os.waitpid(child, 0)[1] == 0
"""
    python(script, lowering.export(talker(LOOPED), tmp_path / "out"))


def test_onnxruntime_s_telemetry_stores_nothing(exported, tmp_path):
    script = "import sys, lowering; lowering.Session(sys.argv[1]).logits([[1]])"
    python(script, exported(LOOPED), HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_the_user_s_own_choice_on_telemetry_stands():
    script = "import os, lowering; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert python(script) == "1\n"
    assert python(script, ORT_DISABLE_TELEMETRY="0") == "0\n"


def test_a_session_runs_within_a_limit_on_address_space(exported):
    script = """
import resource, sys, lowering, psutil
session = lowering.Session(sys.argv[1], threads=1)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), -1))
session.logits([range(90)])
"""
    python(script, exported(LOOPED))


def test_sessions_share_what_a_limit_on_address_space_leaves(exported):
    script = """
import resource, sys, lowering, psutil
sessions = [lowering.Session(sys.argv[1], threads=1) for _ in range(6)]
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), -1))
for session in sessions:
    session.logits([range(90)])
"""
    python(script, exported(LOOPED))
