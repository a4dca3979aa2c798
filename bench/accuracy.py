"""The accuracy rule: logits are as close to the exact ones as llama.cpp's are."""

import numpy as np

# An engine passes when its divergence from the exact logits is within this factor of the peer's.
TOLERANCE = 1.5
# Below this, divergence is float16 rounding and ratios mean nothing.
FLOOR = 1e-5


def divergence(exact: np.ndarray, other: np.ndarray) -> np.ndarray:
    """KL(exact || other) at each position."""

    def log_softmax(x: np.ndarray) -> np.ndarray:
        x = x.astype(np.float64) - x.max(-1, keepdims=True)
        return np.asarray(x - np.log(np.exp(x).sum(-1, keepdims=True)))

    p, q = log_softmax(exact), log_softmax(other)
    return np.asarray((np.exp(p) * (p - q)).sum(-1))


def is_as_accurate(mine: np.ndarray, their_median: float, their_worst: float) -> bool:
    """The median catches a general error; the worst position catches a local one.

    The worst position gets a wide margin, since rounding can flip an expert choice.
    """
    return bool(
        np.median(mine) <= max(TOLERANCE * their_median, FLOOR) and mine.max() <= max(10 * their_worst, 0.05)
    )


def judged(mine: np.ndarray, their_median: float, their_worst: float) -> tuple[bool, str]:
    """The verdict, and the figures with llama.cpp's in brackets."""
    figures = f"median {np.median(mine):.2e} ({their_median:.2e})  worst {mine.max():.2e} ({their_worst:.2e})"
    return is_as_accurate(mine, their_median, their_worst), figures


def report(exact: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Prints the figures for two engines' logits, and gives the verdict on ours."""
    peers = divergence(exact, theirs)
    passed, figures = judged(divergence(exact, ours), float(np.median(peers)), peers.max())
    print(f"KL from exact (llama.cpp's): {figures}")
    return passed
