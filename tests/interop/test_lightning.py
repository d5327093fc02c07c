"""The recipe of docs/lightning.md, run from the page itself."""

import types

import pytest
import torch
from torch.testing import assert_close

import ftrain

from ..test_docs import EXAMPLE, ROOT

L = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings(
    "ignore:GPU available but not used",
    "ignore:Using ModelCheckpoint with manual optimization",
    "ignore:Be aware that when using `ckpt_path`, callbacks",
)

BATCHES = torch.randn(5, 8, 2, generator=torch.Generator().manual_seed(0)) + 3
BATCHES[1] = (BATCHES[1] - 3) * 300  # its gradients overflow in fp16


@pytest.fixture(scope="module")
def page():
    """Its definitions. The last example, which fits, is left to the test of the manual."""
    module = types.ModuleType("lightning_page")
    for example in EXAMPLE.findall((ROOT / "docs" / "lightning.md").read_text())[:-1]:
        exec(example, vars(module))
    return module


def trainer(root, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"enable_checkpointing": "callbacks" in options, **quiet, **options}
    return L.Trainer(accelerator="cpu", devices=1, default_root_dir=root, **options)


def gan(page, seed=0):
    torch.manual_seed(seed)
    return page.GAN()


def assert_same(a, b):
    assert_close((a.state_dict(), a.saved), (b.state_dict(), b.saved), rtol=0, atol=0)


@pytest.fixture(scope="module")
def whole(page, tmp_path_factory):
    """Three epochs, with a checkpoint after every step, and the weights that each validation saw."""
    root, seen = tmp_path_factory.mktemp("whole"), {}

    class Watch(L.Callback):
        def on_validation_batch_start(self, trainer, module, *args):
            seen[trainer.global_step] = {name: value.clone() for name, value in module.nets.state_dict().items()}

    module = gan(page)
    checkpoints = L.pytorch.callbacks.ModelCheckpoint(root, "{step}", every_n_train_steps=1, save_top_k=-1)
    fitted = trainer(root, max_epochs=3, callbacks=[checkpoints, Watch()])
    fitted.fit(module, BATCHES, BATCHES[:1])
    return types.SimpleNamespace(module=module, trainer=fitted, root=root, seen=seen)


def test_it_trains_as_a_plain_loop_does_and_validation_sees_the_weights(page, whole):
    twin = gan(page)
    state = twin.step.init(twin.nets)
    for k, batch in enumerate(BATCHES.repeat(3, 1, 1)):
        state, _ = twin.step(state, batch, active={"disc": True, "gen": k % 2 == 0})
        if (k + 1) % 5 == 0:
            assert_close(whole.seen[k + 1], dict(ftrain.write_back(state).state_dict()), rtol=0, atol=0)
    assert_close(whole.module.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert state.loss_scale["disc"] < 2**16
    assert state.opt_state["gen"]["count"] > 3
    assert not torch.equal(whole.seen[0]["gen.0.weight"], whole.seen[5]["gen.0.weight"])


def test_global_step_and_the_checkpoints_advance(whole):
    assert whole.trainer.global_step == 15
    assert {path.name for path in whole.root.iterdir()} == {f"step={k}.ckpt" for k in range(1, 16)}
    saved = torch.load(whole.root / "step=7.ckpt", weights_only=True)
    assert saved["global_step"] == saved["ftrain"]["step",] == 7


def test_a_resumed_run_is_bit_identical(page, whole, tmp_path):
    first = trainer(tmp_path, max_epochs=1)
    first.fit(gan(page), BATCHES, BATCHES[:1])
    first.save_checkpoint(tmp_path / "epoch.ckpt")
    module = gan(page, seed=1)
    trainer(tmp_path, max_epochs=3).fit(module, BATCHES, BATCHES[:1], ckpt_path=tmp_path / "epoch.ckpt")
    assert_same(module, whole.module)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before the epoch ended")
def test_so_is_one_that_resumes_inside_an_epoch_on_the_same_batches(page, whole, tmp_path):
    module, rest = gan(page, seed=1), list(BATCHES.repeat(3, 1, 1))[7:]
    module.on_before_batch_transfer = lambda batch, _: rest.pop(0) if module.training else batch
    trainer(tmp_path, max_steps=15).fit(module, BATCHES, BATCHES[:1], ckpt_path=whole.root / "step=7.ckpt")
    assert_same(module, whole.module)


def test_a_second_fit_goes_on_and_an_older_checkpoint_is_not_overwritten(page, whole, tmp_path):
    module, fitted = gan(page), trainer(tmp_path, max_epochs=2)
    fitted.fit(module, BATCHES, BATCHES[:1])
    trainer(tmp_path, max_epochs=1).fit(module, BATCHES, BATCHES[:1])
    assert_same(module, whole.module)
    fitted.validate(module, BATCHES[:1], ckpt_path=whole.root / "step=5.ckpt", verbose=False)
    assert_close(dict(module.nets.state_dict()), whole.seen[5], rtol=0, atol=0)


def test_the_state_of_another_optimizer_is_refused(page, whole, tmp_path):
    module = gan(page)
    module.step = ftrain.make_train_step(page.disc_loss, ftrain.optim.adam(), "fp16")
    with pytest.raises(ValueError, match="doesn't fit this step"):
        trainer(tmp_path, max_epochs=3).fit(module, BATCHES, BATCHES[:1], ckpt_path=whole.root / "step=5.ckpt")


def test_the_trainers_own_precision_is_refused(page, tmp_path):
    with pytest.raises(ValueError, match="give the precision to make_train_step"):
        trainer(tmp_path, max_epochs=1, precision="bf16-mixed").fit(gan(page), BATCHES, BATCHES[:1])
