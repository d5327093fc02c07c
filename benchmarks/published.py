"""Short loss curves of published models, beside a plain float32 PyTorch loop. Dropout is off.

It downloads the weights by name, and needs about 5 GB of memory. It fails if a float32 curve is off by more than 1e-4,
or if anything else that it checks is untrue.
"""

import argparse
import gc
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import peft
import torch
import transformers
from torch import nn

from . import recipes
from .measure import show, show_machine
from .recipes import Batch, Recipe

BERT, T5, GPT2 = "google-bert/bert-base-uncased", "google-t5/t5-small", "distilbert/distilgpt2"
TOLERANCE = 1e-4
SENTENCES = [
    ("The soup was warm and very good.", "Die Suppe war warm und sehr gut.", 1),
    ("Our train is late again.", "Unser Zug hat wieder Verspätung.", 0),
    ("I love this garden.", "Ich liebe diesen Garten.", 1),
    ("The roof leaks when it rains.", "Das Dach ist undicht, wenn es regnet.", 0),
    ("What a fine morning!", "Was für ein schöner Morgen!", 1),
    ("Nobody answered.", "Niemand hat geantwortet.", 0),
    ("The children sang beautifully.", "Die Kinder haben wunderschön gesungen.", 1),
    ("My bicycle was stolen last night.", "Mein Fahrrad wurde gestern Nacht gestohlen.", 0),
    ("Thank you for the flowers.", "Danke für die Blumen.", 1),
    ("The coffee is cold.", "Der Kaffee ist kalt.", 0),
    ("We found a quiet lake.", "Wir haben einen ruhigen See gefunden.", 1),
    ("This book is long and dull.", "Dieses Buch ist lang und langweilig.", 0),
]


def bert() -> nn.Module:
    off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return recipes.Classifier(transformers.AutoModel.from_pretrained(BERT, **off))


def t5() -> nn.Module:
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dropout_rate=0.0)


def gpt2() -> nn.Module:
    off = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    return recipes.with_checkpointing(transformers.AutoModelForCausalLM.from_pretrained(GPT2, **off))


def batches_for(name: str, steps: int) -> list[Batch]:
    """Eight sentences each, from a window that moves round the list."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batches = []
    for step in range(steps):
        english, german, is_glad = zip(*(SENTENCES[(4 * step + k) % len(SENTENCES)] for k in range(8)))
        prefix = "translate English to German: " if name == T5 else ""
        batch = tokenizer([prefix + text for text in english], padding=True, return_tensors="pt")
        if name == BERT:
            batch["labels"] = torch.tensor(is_glad)
        else:
            target = tokenizer(list(german), padding=True, return_tensors="pt") if name == T5 else batch
            batch["labels"] = target["input_ids"].masked_fill(target["attention_mask"] == 0, -100)
        batches.append(batch)
    return batches


def untouched(model: nn.Module) -> dict[str, bool]:
    first = bert().state_dict()
    same = {name for name, weight in model.state_dict().items() if torch.equal(weight, first[name])}
    unused = {name for name in first if name.startswith(("bert.encoder.layer.11.", "bert.pooler."))}
    return {"the last layer and the pooler, and nothing else, are bit-identical": same == unused}


def saved(model: nn.Module) -> dict[str, bool]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        if isinstance(model, peft.PeftModel):
            loaded = peft.PeftModel.from_pretrained(gpt2(), folder)
        else:
            loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        weights = loaded.state_dict()
        is_same = all(torch.equal(weight, weights[name]) for name, weight in model.state_dict().items())
    return {
        "save_pretrained holds the trained weights": is_same,
        "the embeddings are still tied": model.get_output_embeddings().weight is model.get_input_embeddings().weight,
    }


@dataclass(frozen=True)
class Case:
    name: str
    load: Callable[[], nn.Module]
    recipe: Callable[[int], Recipe]
    check: Callable[[nn.Module], dict[str, bool]] = lambda model: {}


CASES = {
    "bert": Case(BERT, bert, lambda steps: recipes.adamw(2e-5), untouched),
    "t5": Case(T5, t5, lambda steps: recipes.t5(3e-4, steps)),
    "gpt2": Case(GPT2, gpt2, lambda steps: recipes.adamw(5e-5), saved),
    "lora": Case(GPT2, lambda: recipes.with_lora(gpt2()), lambda steps: recipes.adamw(2e-3), saved),
}


def compare(title: str, case: Case, steps: int) -> bool:
    def fresh() -> nn.Module:
        gc.collect()
        torch.manual_seed(0)
        return case.load()

    batches, recipe = batches_for(case.name, steps), case.recipe(steps)
    plain = recipes.in_torch(fresh(), recipe, batches)
    rows, checks = [("torch, fp32", *(f"{loss:.6f}" for loss in plain.losses), "", "")], {}
    for precision in ("fp32", "fp16"):
        model = fresh()
        run = recipes.in_ftrain(model, recipe, batches, precision)
        gap = max(abs(a - b) for a, b in zip(run.losses, plain.losses))
        rows.append((f"ftrain, {precision}", *(f"{loss:.6f}" for loss in run.losses), f"{gap:.1e}", run.skips))
        checks |= {f"{precision}: {claim}": holds for claim, holds in case.check(model).items()}
        if precision == "fp32":
            checks[f"fp32: the curve is within {TOLERANCE:g}"] = gap <= TOLERANCE
        if precision == "fp32" and recipe.generates:
            checks["fp32: generate gives the same tokens after every step"] = run.generated == plain.generated
        del model
    show(f"{title}: {case.name}", ("loop", *map(str, range(1, steps + 1)), "largest gap", "skips"), rows)
    print("", *(f"- {claim}: {'yes' if holds else 'NO'}" for claim, holds in checks.items()), sep="\n", flush=True)
    return all(checks.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; the default is all")
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    if arguments.steps < 3 or set(arguments.cases) - set(CASES):
        parser.error(f"give at least 3 steps, and cases among {', '.join(CASES)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    show_machine()
    results = [compare(title, CASES[title], arguments.steps) for title in arguments.cases or CASES]
    sys.exit(not all(results))
