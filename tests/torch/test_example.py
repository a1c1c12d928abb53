import re
import runpy
import signal

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.torch.launch import ROOT


def test_the_example_learns_and_a_stopped_run_ends_with_the_same_weights(
    tmp_path, monkeypatch, capsys
):
    def run(checkpoint, stop_at=None):
        steps = []

        def count(*_):
            steps.append(None)
            if len(steps) == stop_at:
                signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr("sys.argv", ["", "--epochs", "4", "--checkpoint", checkpoint])
        with register_optimizer_step_post_hook(count):
            runpy.run_path(str(ROOT / "docs/examples/train_torch.py"), run_name="__main__")
        return len(steps), torch.load(checkpoint, weights_only=True)["model"]

    monkeypatch.chdir(tmp_path)
    steps, weights = run("straight.pt")
    assert float(re.findall(r"accuracy (.*)%", capsys.readouterr().out)[-1]) > 90
    assert run("stopped.pt", stop_at=60)[0] == 60
    rest, resumed = run("stopped.pt")
    assert "resuming from State(seed=0, epoch=1, cursor=512)" in capsys.readouterr().out
    assert rest == steps - 60
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)
