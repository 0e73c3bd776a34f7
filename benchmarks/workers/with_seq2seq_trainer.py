"""``with_seq2seq_trainer.py MODEL BATCHES TOKENS`` runs transformers' trainer on our batches, in turns of TOKENS.

It gets the fastest setup: BF16 autocast, fused AdamW, pre-tokenized batches of similar length, and no label smoothing.
"""

import os
import sys
import tempfile
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, Seq2SeqTrainer, Seq2SeqTrainingArguments

replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)


class TrainerInTurns(Seq2SeqTrainer):
    tokens = 0

    def training_step(self, model: Any, inputs: Any, *more: Any) -> Any:
        if self.tokens >= int(sys.argv[3]):
            replies.write(f"{self.tokens}\n")
            self.tokens = 0
        if not self.tokens and not sys.stdin.readline():
            os._exit(0)
        self.tokens += int(inputs["attention_mask"].sum() + (inputs["labels"] >= 0).sum()) + len(inputs["labels"])
        return super().training_step(model, inputs, *more)


def collate(batches: list[Any]) -> dict[str, torch.Tensor]:
    ((source, target),) = batches[0]
    labels = target[:, 1:].masked_fill(target[:, 1:] == 0, -100)
    return {"input_ids": source, "attention_mask": source != 0, "labels": labels}


if __name__ == "__main__":
    settings = Seq2SeqTrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        bf16=True,
        use_cpu=True,
        optim="adamw_torch_fused",
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    model = AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1])
    TrainerInTurns(model, settings, collate, torch.load(sys.argv[2])).train()
