"""Reads a model's rotary embedding from its config."""

from typing import Any

from warploom._rope import Rope


def rope_of(config: Any) -> Rope | None:
    """None if it has none, or one that only transformers' own code computes."""
    given = dict(getattr(config, "rope_parameters", None) or {})
    kind, fields = given.pop("rope_type", None), {"base": given.pop("rope_theta", None)}
    given.pop("type", None)
    names = {
        "default": (),
        "linear": ("factor",),
        "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
        "yarn": (
            "factor",
            "original_max_position_embeddings",
            "attention_factor",
            "beta_fast",
            "beta_slow",
            "truncate",
        ),
    }
    given = {name: value for name, value in given.items() if value is not None}
    if kind not in names or given.keys() - names[kind] or (kind != "default" and given.get("factor", 0) < 1):
        return None
    if "original_max_position_embeddings" in given:
        given["original_length"] = given.pop("original_max_position_embeddings")
    return Rope(scaling=None if kind == "default" else kind, **fields, **given)
