"""Trains a tiny transformer on text files, which it mixes with equal shares of tokens and packs.

Blank lines separate a file's documents. Attention never crosses from one document to another.
Each host tokenises only its own lanes, and a run that is saved on 1, 2, 4 or 8 devices in all goes
on with the same batches on any other of those numbers.
"""

import argparse
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

import functional_loader as fl
from functional_loader.jax import Loader

ROWS, LENGTH, WIDTH, HEADS, LAYERS = 8, 128, 64, 4, 2
OPTIMIZER = optax.adam(3e-3)


def tokenizer(name):
    """A function from text to tokens, and the size of its vocabulary."""
    if name is None:
        return lambda text: np.frombuffer(text.encode(), np.uint8).astype(np.int32), 256
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(name) if Path(name).is_file() else Tokenizer.from_pretrained(name)
    if hasattr(loaded, "compile"):  # Needed from tokenizers 1.0.
        loaded = loaded.compile()
    return lambda text: np.array(loaded.encode(text).ids, np.int32), loaded.get_vocab_size()


def documents(path):
    text = path.read_text(encoding="utf-8-sig")
    return [part.strip() + "\n" for part in re.split(r"\n\s*\n", text) if part.strip()]


def packed_batches(paths, tokenize):
    """Batches of packed documents and their next tokens. `tokenize` runs in the workers."""
    sources = {str(path): fl.source(documents(path)) for path in paths}
    parts = {name: source.shuffle(lanes=ROWS).map(tokenize) for name, source in sources.items()}
    # By samples, a file of short documents would get only a small share of the tokens.
    mixed = fl.mix(parts, weights=dict.fromkeys(parts, 1), by="tokens")
    rows = mixed.pack(LENGTH, split=True)
    return rows.batch(ROWS).map(fl.causal_lm(shift=True))


def initial_params(key, vocabulary):
    keys = iter(jax.random.split(key, 2 + 4 * LAYERS))

    def draw(*shape):
        return 0.02 * jax.random.normal(next(keys), shape)

    sizes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    layers = [[draw(*size) for size in sizes] for _ in range(LAYERS)]
    return {"tokens": draw(vocabulary, WIDTH), "positions": draw(LENGTH, WIDTH), "layers": layers}


def predict(params, batch):
    segments = batch["segment_ids"]
    same_document = segments[:, None, :, None] == segments[:, None, None, :]
    x = params["tokens"][batch["input_ids"]] + params["positions"][batch["position_ids"]]
    for project, merge, widen, narrow in params["layers"]:
        heads = (jax.nn.standardize(x) @ project).reshape(*segments.shape, 3 * HEADS, -1)
        seen = jax.nn.dot_product_attention(
            *jnp.split(heads, 3, axis=2), mask=same_document, is_causal=True
        )
        x += seen.reshape(x.shape) @ merge
        x += jax.nn.gelu(jax.nn.standardize(x) @ widen) @ narrow
    return jax.nn.standardize(x) @ params["tokens"].T


def loss_of(params, batch):
    logits = predict(params, batch)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return losses.mean(where=batch["loss_mask"])


@jax.jit
def update(params, moments, batch):
    loss, gradients = jax.value_and_grad(loss_of)(params, batch)
    changes, moments = OPTIMIZER.update(gradients, moments)
    return optax.apply_updates(params, changes), moments, loss


def save(path, model, state):
    """One file, so that neither can be saved without the other."""
    partial = path.with_suffix(".partial.npz")
    np.savez(partial, json.dumps(state.to_dict()), *jax.tree.leaves(model))
    partial.replace(path)


def restore(path, like):
    with np.load(path) as saved:
        state, *leaves = saved.values()
    model = jax.tree.unflatten(jax.tree.structure(like), leaves)
    return model, fl.State.from_dict(json.loads(state.item()))


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="text in UTF-8")
    parser.add_argument("--tokenizer", help="a Hugging Face name or file; by default, bytes")
    parser.add_argument("--steps", type=int, default=300, help="to take in this run")
    parser.add_argument("--workers", type=int, help="by default, as many as suit the machine")
    parser.add_argument("--checkpoint", type=Path, help="an .npz to resume from and to save to")
    parser.add_argument("--coordinator", help="host 0's address:port, for several hosts")
    parser.add_argument("--hosts", type=int, help="how many; Slurm and TPUs need not say")
    parser.add_argument("--host", type=int, help="this one's number, from 0")
    return parser.parse_args()


def main():
    args = arguments()
    if args.coordinator:
        place = args.coordinator, args.hosts, args.host
        jax.distributed.initialize(*place, coordinator_bind_address=args.coordinator)
    tokenize, vocabulary = tokenizer(args.tokenizer)
    pipeline = packed_batches(args.files, tokenize)
    params = initial_params(jax.random.key(0), vocabulary)
    model, state, losses = (params, OPTIMIZER.init(params)), pipeline.init(seed=0), []
    if args.checkpoint and args.checkpoint.exists():
        model, state = restore(args.checkpoint, model)

    rows = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    workers = "auto" if args.workers is None else args.workers
    with Loader(pipeline, sharding=rows, workers=workers) as loader:
        for _ in (bar := tqdm(range(args.steps))):
            batch, state = loader.step(state)
            *model, loss = update(*model, batch)
            losses.append(float(loss))
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        if args.checkpoint and jax.process_index() == 0:
            save(args.checkpoint, model, state)
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}")


if __name__ == "__main__":
    main()
