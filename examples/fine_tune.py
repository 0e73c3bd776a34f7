"""Fine-tunes a Hugging Face language model with `Trainer`. It needs `pip install transformers accelerate`.

fpharness compare --precision fp32,fp16,fp8 -- python examples/fine_tune.py --out {out}
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics  # Python's reference manual: 500 KB of English that every Python has

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import fpharness
from fpharness.integrations.transformers import attach

CONTEXT, BATCH = 64, 4


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="by default, Python's reference manual")
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--held-out", type=int, default=32, help="the number of passages to hold out")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--out", default="trainer_output", help="the folder for Trainer's own files")
    args = parser.parse_args()
    text = args.text.read_text("utf-8") if args.text else " ".join(" ".join(topics.values()).split())
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    passages = [{"input_ids": row, "labels": row} for row in ids.unfold(0, CONTEXT, CONTEXT)]

    run = fpharness.Run(precision=args.precision).start()
    model = AutoModelForCausalLM.from_pretrained(args.model)
    settings = TrainingArguments(
        output_dir=args.out,
        max_steps=args.updates,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(
        model, settings, train_dataset=passages[: -args.held_out], eval_dataset=passages[-args.held_out :]
    )
    attach(trainer, run)
    trainer.train()
    run.finish()  # optional: a run that is still open finishes when the process exits


if __name__ == "__main__":
    main()
