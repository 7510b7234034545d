"""Fine-tune stock distilgpt2 privately, with its tied head and its own loss, and save it.

python examples/train_distilgpt2.py OUTPUT_FOLDER [--text FILE] [--steps 20] [--batch-size 32]
"""

import argparse
import itertools
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dpcheck

NAME, DELTA = "distilbert/distilgpt2", 1e-5


def made_up_notes():
    notes = [
        f"Patient {age}, seen on {day} with {complaint}. Plan: {plan}."
        for age, day, complaint, plan in itertools.product(
            range(20, 80),
            ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"],
            ["a cough", "back pain", "a mild fever", "a sprained ankle"],
            ["rest", "review in a week", "blood tests"],
        )
    ]
    random.Random(0).shuffle(notes)
    return notes


def loss_fn(model, batch):
    return model(**batch).loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--text", type=Path, help="one record a line (default: made-up clinical notes)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--length", type=int, default=24, help="tokens kept of each record")
    parser.add_argument("--epsilon", type=float, default=8.0)
    arguments = parser.parse_args()
    lines = arguments.text.read_text(encoding="utf-8").splitlines() if arguments.text else made_up_notes()
    lines = [line for line in lines if line.strip()]
    held_out, records = lines[:16], lines[16:]

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(NAME)

    def collate(texts):
        # A fixed length: padding to the longest would let one record change the others.
        batch = tokenizer(
            texts, padding="max_length", truncation=True, max_length=arguments.length, return_tensors="pt"
        )
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    @torch.no_grad()
    def held_out_loss():
        return loss_fn(model.eval(), collate(held_out)).item()

    before = held_out_loss()
    training = dpcheck.make_private(
        model.train(),
        torch.optim.Adam(model.parameters(), lr=5e-4),
        records,
        loss_fn,
        collate_fn=collate,
        collate_is_per_sample=True,
        batch_size=arguments.batch_size,
        max_physical_batch_size=32,
        max_grad_norm=1.0,
        target_epsilon=arguments.epsilon,
        target_delta=DELTA,
        steps=arguments.steps,
    )
    training.fit()
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)
    print(f"held-out loss (epsilon does not cover these records): {before:.2f} -> {held_out_loss():.2f}")
    print(f"epsilon: {training.epsilon():.3f} at delta {DELTA}")


if __name__ == "__main__":
    main()
