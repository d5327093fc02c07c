"""`make demo` trains on real data, shows what it does, and fails if the model falls short."""

import re

import pytest

from benchmarks import demo


def test_the_demo_reaches_its_target_through_the_compiled_fp16_update(capsys):
    demo.main()
    output = capsys.readouterr().out
    rows = [line.replace(",", "").split() for line in output.splitlines() if re.match(r" +\d+ ", line)]
    epochs, losses, scales, skipped = ([float(row[column]) for row in rows] for column in range(4))
    assert epochs == list(range(1, demo.EPOCHS + 1))
    assert losses[-1] < losses[0] / 2
    assert len(set(scales)) > 1
    assert 0 < sum(skipped) < 15
    assert re.search(r"TrainStep in torch.float16.*update: compiled", output, re.DOTALL)
    assert float(re.search(r"Held-out accuracy ([\d.]+)%", output)[1]) >= 97


def test_the_demo_fails_when_the_model_falls_short():
    with pytest.raises(SystemExit, match="short of the target, 97%"):
        demo.main(epochs=1)


def test_no_held_out_image_is_trained_on():
    train, held_out = ({image.numpy().tobytes() for image, _ in data} for data in demo.digits())
    assert (len(train), len(held_out), len(train | held_out)) == (1347, 450, 1797)
