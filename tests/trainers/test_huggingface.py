"""`ftrain.huggingface.Trainer` against the stock `transformers.Trainer`."""

import pytest
import torch
from torch.testing import assert_close

import ftrain
from ftrain import optim

from .interrupts import interrupt_after_each_step

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")

Stock, Ours = transformers.Trainer, ftrain.huggingface.Trainer
ARGUMENTS = {"learning_rate": 1e-2, "weight_decay": 0.1, "warmup_steps": 2, "max_grad_norm": 0.5, "adam_epsilon": 1e-4}


def examples(count=22):
    """They have 1 to 7 target tokens. Eleven batches of two leave a last update with fewer microbatches."""
    tokens = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) <= k * k % 7, -100)}
        for k, row in enumerate(tokens)
    ]


def llama(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, attention_dropout=dropout, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def lora(seed=0, dropout=0.0):
    peft = pytest.importorskip("peft")
    model = llama(0)
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=dropout, task_type="CAUSAL_LM"))


def make(kind, folder, model=None, given=None, base=ARGUMENTS, **arguments):
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    defaults |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "report_to": [], "use_cpu": True}
    args = transformers.TrainingArguments(str(folder), **defaults | base | arguments)
    return kind(model or llama(), args, **{"train_dataset": examples(), "eval_dataset": examples(6)} | (given or {}))


def trained(*args, resume=None, **kwargs):
    trainer = make(*args, **kwargs)
    trainer.train(resume)
    return trainer


def logs(trainer):
    names = ("loss", "grad_norm", "learning_rate", "eval_loss")
    return [{name: row[name] for name in names if name in row} for row in trainer.state.log_history]


def weights(model):
    return {name: weight.detach().cpu().clone() for name, weight in model.named_parameters()}


def assert_alike(ours, stock, tolerance=1e-4):
    assert len(logs(stock)) > 4
    assert_close(logs(ours), logs(stock), rtol=tolerance, atol=tolerance / 10)
    assert_close(weights(ours.model), weights(stock.model), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"gradient_accumulation_steps": 1, "max_grad_norm": 0.0, "lr_scheduler_type": "cosine"},
        {"label_smoothing_factor": 0.1, "gradient_checkpointing": True},
        {"optim": "sgd", "optim_args": "momentum=0.9", "lr_scheduler_type": "polynomial"},
        {"optim": "adagrad", "optim_args": "eps=1e-4"},
        {"optim": "rmsprop", "optim_args": "eps=1e-3"},
        {"optim": "adafactor"},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}},
    ],
    ids=lambda arguments: "-".join(map(str, list(arguments.values())[:2])),
)
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing:FutureWarning")
def test_losses_norms_rates_evaluations_and_weights_are_the_stock_trainers(arguments, tmp_path):
    assert_alike(*(trained(kind, tmp_path, eval_strategy="steps", eval_steps=3, **arguments) for kind in (Ours, Stock)))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 3e-2), ("fp16", 5e-3)])
def test_half_precision_follows_the_arguments(precision, tolerance, tmp_path):
    ours = trained(Ours, tmp_path, **{precision: True})
    assert {"bf16": "torch.bfloat16", "fp16": "torch.float16"}[precision] in repr(ours.step)
    assert_alike(ours, trained(Stock, tmp_path), tolerance)


def test_a_skipped_step_holds_the_scheduler_back(tmp_path):
    scale = ftrain.DynamicScale(2.0**24)
    ours = trained(Ours, tmp_path, given={"step_options": {"loss_scale": scale}}, fp16=True, num_train_epochs=4)
    assert 0 < ours.lr_scheduler.last_epoch == ours.train_state.opt_state["0"]["count"] < ours.state.global_step


def test_lora_and_a_loss_that_is_a_plain_mean(tmp_path):
    class Mean:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    def run(kind):
        trainer = make(type("Own", (Mean, kind), {}), tmp_path, lora())
        trainer.model_accepts_loss_kwargs = False
        trainer.train()
        return trainer

    assert_alike(run(Ours), run(Stock))


def test_it_combines_with_another_trainer_class_and_a_users_optimizer_and_scheduler(tmp_path):
    def run(kind):
        optimizer = torch.optim.NAdam((model := llama()).parameters(), eps=1e-4)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 9)  # which also moves the betas
        return trained(kind, tmp_path, model, {"optimizers": (optimizer, scheduler)})

    class Halved(Stock):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) / 2

    assert_alike(run(type("Both", (Ours, Halved), {})), run(Halved))


def test_a_spec_replaces_the_optimizer_schedule_and_clip(tmp_path):
    spec = optim.chain(optim.clip_by_global_norm(0.5), optim.sgd(ftrain.schedules.linear(0.1, 0.0, 8)))
    stock = trained(Stock, tmp_path, base={"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.5})
    assert_alike(trained(Ours, tmp_path, given={"opt_spec": spec}, base={}), stock)


def test_callbacks_and_saved_models_have_the_trained_weights(tmp_path):
    class Watch(transformers.TrainerCallback):
        def __init__(self):
            self.seen = []

        def on_step_end(self, args, state, control, model, **kwargs):
            self.seen.append(weights(model))

    watches = {kind: Watch() for kind in (Ours, Stock)}
    for kind, watch in watches.items():
        trained(kind, tmp_path, given={"callbacks": [watch]})
    assert_close(watches[Ours].seen, watches[Stock].seen, rtol=1e-4, atol=1e-4)
    trained(Ours, tmp_path, save_strategy="steps", save_steps=3).save_model(tmp_path / "last")
    for folder, k in (("checkpoint-3", 2), ("last", -1)):
        saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / folder)
        assert_close(weights(saved), watches[Ours].seen[k], rtol=0, atol=0)


@pytest.mark.parametrize("event", ["on_log", "on_epoch_end", "on_evaluate", "on_save", "on_train_end"])
def test_so_do_callbacks_that_do_not_run_at_every_step(event, tmp_path):
    def seen(kind):
        found, options = [], {"logging_steps": 5, "eval_steps": 3, "save_steps": 7}
        note = lambda *args, model, **kwargs: found.append(weights(model))
        given = {"callbacks": [type("Watch", (transformers.TrainerCallback,), {event: note})]}
        trained(kind, tmp_path, given=given, eval_strategy="steps", save_strategy="steps", **options)
        return found

    assert_close(ours := seen(Ours), seen(Stock), rtol=1e-4, atol=1e-4)
    assert ours


def test_the_best_model_at_the_end_and_a_second_train(tmp_path):
    def run(kind):
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
        trainer = trained(kind, tmp_path / kind.__module__, eval_strategy="epoch", save_strategy="epoch", **best)
        assert trainer.state.best_global_step == 4
        trainer.train()
        return trainer

    assert_alike(run(Ours), run(Stock))


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (llama, {}),
        (lora, {"fp16": True}),
        (lambda *args: llama(*args).bfloat16(), {"bf16": True}),
        (llama, {"optim": "adafactor"}),
        (llama, {"given": {"step_options": {"precision": ftrain.Policy(torch.bfloat16, master_bits=24, slot_bits=8)}}}),
    ],
    ids=["fp32", "lora in fp16", "a bf16 model", "adafactor", "narrow"],
)
def test_resuming_is_exact_with_dropout(model, arguments, tmp_path):
    whole = trained(Ours, tmp_path, model(0, 0.3), save_strategy="steps", save_steps=3, **arguments)
    resumed = trained(Ours, tmp_path / "new", model(1, 0.3), resume=str(tmp_path / "checkpoint-3"), **arguments)
    assert logs(resumed) == logs(whole)
    assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adamw_torch", "adafactor"])
def test_it_resumes_the_stock_trainers_checkpoint(name, tmp_path):
    stock = trained(Stock, tmp_path, save_strategy="steps", save_steps=3, optim=name)
    assert_alike(trained(Ours, tmp_path / "new", llama(1), resume=str(tmp_path / "checkpoint-3"), optim=name), stock)


def test_a_checkpoint_without_optimizer_state_is_warned_of(tmp_path):
    trained(Ours, tmp_path, save_strategy="steps", save_steps=3, save_only_model=True)
    with pytest.warns(UserWarning, match="starts afresh"):
        trained(Ours, tmp_path, resume=str(tmp_path / "checkpoint-3"))


def test_an_error_leaves_the_trained_weights_in_the_model(tmp_path):
    calls = iter(range(7))
    collate = lambda rows: (next(calls, None) is None and 1 / 0) or transformers.default_data_collator(rows)
    trainer = make(Ours, tmp_path, given={"data_collator": collate})
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert trainer.state.global_step == 2
    assert_close(weights(trainer.model), dict(trainer.train_state.params), rtol=0, atol=0, check_device=False)


class ReadsGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *args, **kwargs):
        pass


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"optim": "paged_adamw_8bit"}, "optim='paged_adamw_8bit'"),
        ({"enable_jit_checkpoint": True}, "enable_jit_checkpoint"),
        ({"ddp_broadcast_buffers": False}, "ddp_broadcast_buffers"),
        ({"given": {"opt_spec": optim.lion()}}, "'learning_rate'"),
        ({"given": {"step_options": {"batch_weight": len}}}, "batch_weight"),
        ({"given": {"callbacks": [ReadsGradients()]}}, "ReadsGradients.on_pre_optimizer_step"),
        ({"given": {"optimizer_cls_and_kwargs": (type("Own", (torch.optim.SGD,), {}), {})}}, "from_torch.Own"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_cannot_honour_is_refused_by_name(arguments, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        trained(Ours, tmp_path, **arguments)


@pytest.mark.parametrize("calls", [[Stock], [Ours, Ours], [Ours, Stock]], ids=["stock", "twice", "another backward"])
def test_a_training_step_that_does_not_take_one_step_alone_is_refused(calls, tmp_path):
    training_step = lambda *args: sum(kind.training_step(*args) for kind in calls)
    with pytest.raises(RuntimeError, match="must call ftrain's training_step once"):
        trained(type("Own", (Ours,), {"training_step": training_step}), tmp_path)


def test_a_ctrl_c_as_the_step_returns_loses_nothing(tmp_path, monkeypatch):
    expected = weights(trained(Ours, tmp_path, max_steps=1, warmup_steps=0).model)
    interrupt_after_each_step(monkeypatch)
    trainer = make(Ours, tmp_path, max_steps=1, warmup_steps=0)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert_close(weights(trainer.model), expected, rtol=0, atol=0)


def test_a_microbatch_without_targets_does_not_skip_the_update_and_a_nan_is_warned_of(tmp_path):
    def run(kind, model):
        rows = [
            row | {"labels": row["labels"].clamp(max=-100)} if k % 3 == 0 else row for k, row in enumerate(examples())
        ]
        trainer = make(kind, tmp_path, model, {"train_dataset": rows}, per_device_train_batch_size=1)
        trainer.model_accepts_loss_kwargs = False
        trainer.train()
        return weights(trainer.model)

    assert_close(run(Ours, llama()), run(Stock, llama()), rtol=1e-4, atol=1e-4)
    (broken := llama()).lm_head.register_forward_hook(lambda module, args, logits: logits * torch.nan)
    with pytest.warns(UserWarning, match="loss is not finite"):
        run(Ours, broken)


@pytest.mark.parametrize("name", ["adamw_torch", "adafactor"])
def test_an_optimizer_keeps_its_state_for_another_trainer_and_over_freezing(name, tmp_path):
    def run(kind):
        first = trained(kind, tmp_path, optim=name)
        first.model.model.norm.requires_grad_(False)
        return trained(kind, tmp_path, first.model, {"optimizers": (first.optimizer.optimizer, None)})

    assert_alike(run(Ours), run(Stock))


def test_parameters_outside_the_optimizer_and_an_edited_checkpoint_are_warned_of(tmp_path):
    optimizer = torch.optim.SGD((model := llama()).lm_head.parameters())
    with pytest.warns(UserWarning, match="The optimizer lacks"):
        trained(Ours, tmp_path, model, {"optimizers": (optimizer, None)})
    trained(Ours, tmp_path, save_strategy="steps", save_steps=3)
    llama(1).save_pretrained(tmp_path / "checkpoint-3")
    with pytest.warns(UserWarning, match="has other values"):
        trained(Ours, tmp_path, resume=str(tmp_path / "checkpoint-3"))
