"""Trains an EAGLE-3 draft for SmolLM2 on its own answers, and measures it on prompts that it has not seen."""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxserve
from benchmarks.draft_prompts import HELD_OUT, training_prompts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = {"dtype": "float32", "context_length": 256, "max_running_requests": 64, "max_total_tokens": 16384}
CAPTURES = [2, 15, 27]
LENGTH, CHUNK, BATCH = 160, 64, 2
MEASURED, NEW_TOKENS, LOOP = 50, 96, 8


def answers(folder: Path, count: int) -> list[Path]:
    """Files of `CHUNK` conversations each, with the hidden states that generating them gave. Those there are kept."""
    files = [folder / f"answers-{index}.npz" for index in range(count // CHUNK)]
    if all(file.exists() for file in files):
        return files
    folder.mkdir(parents=True, exist_ok=True)
    with jaxserve.Engine(MODEL, **ENGINE) as engine:
        for index, file in enumerate(files):
            if file.exists():
                continue
            start = time.perf_counter()
            prompts = [chat_ids(engine, text) for text in training_prompts()[index * CHUNK : (index + 1) * CHUNK]]
            settings = [
                {"temperature": 0.5, "seed": index * CHUNK + row, "max_new_tokens": LENGTH + 1 - len(prompt)}
                for row, prompt in enumerate(prompts)
            ]
            results = engine.generate(None, settings, prompts, return_hidden_states=[*CAPTURES, -1])
            ids, spans = np.zeros((CHUNK, LENGTH), np.int32), np.zeros((CHUNK, 2), np.int32)
            states = np.zeros((len(CAPTURES) + 1, CHUNK, LENGTH, engine.model.config.hidden_size), np.float16)
            for row, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
                text = prompt + result["output_ids"][:-1]  # The last token was never run.
                ids[row, : len(text)], spans[row] = text, (len(prompt), len(text))
                states[:, row, : len(text)] = [result["meta_info"]["hidden_states"][n] for n in (*CAPTURES, -1)]
            np.savez(partial := folder / "partial.npz", ids=ids, spans=spans, states=states)
            partial.rename(file)
            print(f"{file.name}: {np.diff(spans).sum()} tokens in {time.perf_counter() - start:.0f} s", flush=True)
    return files


def chat_ids(engine: jaxserve.Engine, text: str) -> list[int]:
    messages = [{"role": "user", "content": text}]
    return list(engine.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))


def fit(files: list[Path], path: Path, arguments: argparse.Namespace) -> None:
    chunks = [np.load(file) for file in files]
    ids, spans = (np.concatenate([chunk[key] for chunk in chunks]) for key in ("ids", "spans"))
    states = np.concatenate([chunk["states"] for chunk in chunks], axis=1)
    present = np.arange(LENGTH) < spans[:, 1:]
    answer = present & (np.arange(LENGTH) >= spans[:, :1])
    target = jaxserve.load_model(MODEL, "float32")
    counts = np.bincount(ids[answer], minlength=target.config.vocab_size)
    commonest = np.argsort(-counts, kind="stable")[: arguments.vocab]
    draft = jaxserve.init_draft(target, "EAGLE3", draft_vocab=commonest, captures=CAPTURES)

    def loss(draft: Any, target: Any, batch: Any) -> jax.Array:
        return jaxserve.draft_loss(draft, target, **batch, steps=arguments.chain)

    def batches() -> Iterator[dict[str, Any]]:
        random = np.random.default_rng(0)
        for epoch in range(arguments.epochs):
            for rows in random.permutation(len(ids)).reshape(-1, BATCH):
                given = dict(zip((*CAPTURES, -1), states[:, rows], strict=True))
                masks = {"attention_mask": present[rows], "loss_mask": answer[rows]}
                yield {"input_ids": ids[rows], "hidden_states": given, **masks}
            print(f"Epoch {epoch + 1} ended at {time.perf_counter() - start:.0f} s", flush=True)

    steps, start = arguments.epochs * len(ids) // BATCH, time.perf_counter()
    rate = optax.warmup_cosine_decay_schedule(0, 1.5e-3, steps // 20, steps, 5e-5)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95, weight_decay=0.05))
    draft, losses = jaxserve.train(loss, draft, optimizer, batches(), frozen=target)
    by_epoch = np.reshape(losses, (arguments.epochs, -1)).mean(1).round(2)
    print(f"{steps} steps on {answer.sum():,} tokens of answers; KL by epoch {by_epoch}", flush=True)
    jaxserve.save_draft(draft, target, path, overwrite=True)


def loops(ids: list[int]) -> bool:
    """Whether any run of `LOOP` tokens comes twice."""
    runs = [tuple(ids[start : start + LOOP]) for start in range(len(ids) - LOOP + 1)]
    return len(set(runs)) < len(runs)


def measure(path: Path, record: Path) -> None:
    """Takes the held-out prompts in order, until `MEASURED` of them have outputs that do not loop."""
    speculation = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": path, "speculative_num_steps": 3}
    speculation["speculative_max_batch_size"] = CHUNK  # By default, a batch this large does not speculate.
    results: list[Any] = []
    kept: list[Any] = []
    with jaxserve.Engine(MODEL, **ENGINE, **speculation) as engine:
        while len(kept) < MEASURED and (texts := HELD_OUT[len(results) :][: MEASURED + 12 - len(kept)]):
            prompts = [chat_ids(engine, text) for text in texts]
            results += engine.generate(None, {"temperature": 0, "max_new_tokens": NEW_TOKENS}, prompts)
            kept = [result for result in results if not loops(result["output_ids"])]
    record.write_text(json.dumps(dict(zip(HELD_OUT, results, strict=False)), indent=2))
    print(f"{len(results) - len(kept)} of {len(results)} outputs loop")
    metas = [result["meta_info"] for result in kept[:MEASURED]]
    rounds, lengths = (np.array([meta[key] for meta in metas]) for key in ("spec_verify_ct", "spec_accept_length"))
    print(
        f"{np.average(lengths, weights=rounds):.3f} tokens a round over {len(metas)} prompts, {rounds.sum()} rounds; "
        f"by prompt, from {lengths.min():.2f} to {lengths.max():.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Keeps the answers for a rerun, the draft and the measured outputs.")
    most = len(training_prompts()) // CHUNK * CHUNK
    parser.add_argument("--answers", type=int, default=320, choices=range(CHUNK, most + 1, CHUNK))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--vocab", type=int, default=4096, help="The draft proposes this many of the commonest tokens.")
    parser.add_argument("--chain", type=int, default=1, help="The steps of a chain that the loss covers.")
    arguments = parser.parse_args()
    if min(arguments.epochs, arguments.vocab, arguments.chain) < 1:
        parser.error("--epochs, --vocab and --chain must be positive.")
    fit(answers(arguments.folder, arguments.answers), arguments.folder / "draft", arguments)
    start = time.perf_counter()
    measure(arguments.folder / "draft", arguments.folder / "held_out.json")
    print(f"Measuring took {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
