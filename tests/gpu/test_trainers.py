"""The trainers on a GPU, where Lightning moves the modules and accelerate has a loss scaler of its own."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("precision", "tolerance"), [({}, 1e-3), ({"fp16": True}, 1e-2), ({"bf16": True}, 5e-2)])
def test_the_trainer_has_the_stock_trainers_losses_and_resumes(precision, tolerance, tmp_path):
    from ..trainers import test_huggingface as hf  # skips this test without transformers

    options = {"use_cpu": False, "eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 3, **precision}
    stock, ours = (hf.trained(kind, tmp_path / kind.__module__, **options) for kind in (hf.Stock, hf.Ours))
    assert ours.info.loss.is_cuda
    hf.assert_alike(ours, stock, tolerance)
    checkpoint = tmp_path / hf.Ours.__module__ / "checkpoint-3"
    resumed = hf.trained(hf.Ours, tmp_path, hf.llama(1), resume=str(checkpoint), **options)
    assert_close(hf.weights(resumed.model), hf.weights(ours.model), rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`, callbacks")
def test_lightning_trains_resumes_and_brings_the_state_back_to_the_cpu(tmp_path):
    from ..trainers import test_lightning as pl  # skips this test without Lightning

    def fit(module, epochs, **options):
        fitted = pl.trainer(tmp_path, max_epochs=epochs, accelerator="cuda")
        fitted.fit(module, pl.BATCHES, pl.BATCHES[:1], **options)
        return fitted

    fit(pl.GAN(), 1).save_checkpoint(tmp_path / "first.ckpt")
    fit(whole := pl.GAN(), 2)
    fit(resumed := pl.GAN(1), 2, ckpt_path=tmp_path / "first.ckpt")
    pl.assert_same(resumed, whole)
    assert whole.seen[10]["gen.0.weight"].is_cuda
    assert torch.equal(whole.state.params["gen.0.weight"], whole.seen[10]["gen.0.weight"].cpu())
    assert not torch.equal(whole.seen[10]["gen.0.weight"], whole.seen[0]["gen.0.weight"])
