"""A run's figures, computed from its log."""

from collections import Counter
from collections.abc import Iterable
from typing import Any


def gradient_shares(layers: dict[str, Any]) -> dict[str, float | None]:
    """Over one probe's layers: the zero and subnormal shares of weight gradients, and the least headroom."""
    weights = [layer["weights"] for layer in layers.values() if layer["weights"]]
    values = sum(histogram["values"] for histogram in weights) or 1
    both = weights + [layer["activations"] for layer in layers.values() if layer["activations"]]
    return {
        **{share: sum(h[share] * h["values"] for h in weights) / values for share in ("zero", "subnormal")},
        "headroom": min((h["headroom"] for h in both if h["headroom"] is not None), default=None),
    }


def summarize_log(events: Iterable[dict[str, Any]]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    last: dict[str, Any] = {}
    precisions: list[str] = []
    best, scale = None, None
    for event in events:
        kind = event["event"]
        last[kind] = event
        counts[kind] += 1
        if kind in ("step", "skip"):
            scale = event["loss_scale"]
            counts.update({f"{kind}_seconds": event["seconds"], "tokens": event.get("tokens", 0)})
            counts.update(calibrating=int(event.get("calibrating", 0)), tokens_lost=event.get("tokens_lost", 0))
        elif kind == "scale":
            scale = event["new"]
        elif kind == "validation" and event["best"]:
            best = {key: event[key] for key in ("update", "loss", "nll", "bleu")}
        elif kind == "start" and precisions[-1:] != [event["precision"]]:
            precisions.append(event["precision"])
    layers = last.get("gradients", {}).get("layers")
    return {
        "precisions_used": precisions,
        "attempts": counts["step"] + counts["skip"],
        "updates": counts["step"],
        "skipped": counts["skip"],
        "skipped_calibrating": counts["calibrating"],
        "skipped_later": counts["skip"] - counts["calibrating"],
        "tokens_lost": counts["tokens_lost"],
        "scale_changes": counts["scale"],
        "loss_scale": scale,
        "epochs": last.get("step", {}).get("epoch"),
        "tokens": counts["tokens"],
        "tokens_per_second": counts["tokens"] / counts["step_seconds"] if counts["step"] else None,
        "train_seconds": counts["step_seconds"] + counts["skip_seconds"],
        "validation_loss": last.get("validation", {}).get("loss"),
        "best_validation": best,
        "gradients": layers and gradient_shares(layers),
        "compute_types": layers and {name: layer["dtype"] for name, layer in layers.items()},
    }
