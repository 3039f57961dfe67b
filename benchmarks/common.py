"""What the benchmark scripts share."""

import time
from pathlib import Path

import numpy as np
import torch

import torch_ami as ami

IMAGES = Path(__file__).parent.parent / "docs" / "images"
torch.set_num_threads(1)


def generator(seed):
    return torch.Generator().manual_seed(seed)


def train(env, policies, learner, episodes, **options):
    return ami.Trainer(env, policies, learner, progress=False, regret=True, **options).run(episodes)


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def band(axes, x, runs, label, **style):
    """The mean over seeds, with their range shaded."""
    (line,) = axes.plot(x, np.mean(runs, 0), label=label, **style)
    axes.fill_between(x, np.min(runs, 0), np.max(runs, 0), color=line.get_color(), alpha=0.2, linewidth=0)


def save(figure, folder, name):
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / name, dpi=90)
    print(f"wrote {folder / name}")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
