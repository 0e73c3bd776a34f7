"""Fine-tuning a Hugging Face causal model with `Trainer`. It needs `pip install transformers accelerate`.

fpharness compare --precision fp32,bf16,fp8 -- python examples/fine_tune.py

Trainer steps the optimizer itself, which serves every mode without a loss scale: all but those in FP16.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics  # Python's reference manual: 500 KB of English that every Python has

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import fpharness

CONTEXT, BATCH = 64, 4


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="by default, Python's reference manual")
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--held-out", type=int, default=32, help="passages")
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    text = args.text.read_text("utf-8") if args.text else " ".join(" ".join(topics.values()).split())
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    passages = ids.unfold(0, CONTEXT, CONTEXT)
    train, held_out = passages[: -args.held_out], passages[-args.held_out :]

    with fpharness.Run(precision=args.precision) as run:
        model = AutoModelForCausalLM.from_pretrained(args.model)
        run.wrap(model)
        settings = TrainingArguments(
            output_dir=str(run.folder / "trainer"),
            seed=run.seed,  # or Trainer would seed every run alike
            max_steps=args.updates,
            per_device_train_batch_size=BATCH,
            save_strategy="no",
            report_to="none",
        )
        Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in train]).train()

        def losses(batch: Tensor) -> Tensor:
            batch = batch.to(model.device)
            logits, labels = model(batch).logits[:, :-1], batch[:, 1:]
            return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels).mean(1)

        print(f"Held-out loss {run.validate(losses, torch.split(held_out, BATCH)):.4f}, in {run.folder}")


if __name__ == "__main__":
    main()
