"""Score and mask rules, and block masks."""

from collections.abc import Callable
from typing import Any, ClassVar

from warploom import _core, expr
from warploom._dispatch import call, is_tracing
from warploom._errors import InvalidArgumentError
from warploom._lookup import TRACED_ARRAYS

_PLACE = tuple(expr.variable(name, int) for name in ("batch", "head", "query", "key"))


class _Rule:
    _variables: ClassVar[tuple[expr.Expr, ...]]
    _remember: ClassVar[Callable[[_core.Node], tuple[str, list[int]]]]

    def __init__(self, function: Callable[..., Any]) -> None:
        arrays: list[Any] = []
        token = TRACED_ARRAYS.set(arrays)
        try:
            self.key, numbers = type(self)._remember(expr.node_of(function(*self._variables)))
        finally:
            TRACED_ARRAYS.reset(token)
        self.arrays = [arrays[number] for number in numbers]


class ScoreMod(_Rule):
    """A function of (score, batch, head, query, key), traced once. A bare function is traced at each call.

    It keeps the arrays that the function looked up, and sees later changes to their values.
    """

    _variables, _remember = (expr.variable("score"), *_PLACE), _core.score_rule


class MaskMod(_Rule):
    """The same for a function of (batch, head, query, key) that says whether to keep a score."""

    _variables, _remember = _PLACE, _core.mask_rule


ScoreFunction = ScoreMod | Callable[..., Any] | None
MaskFunction = MaskMod | Callable[..., Any] | None


def _traced(kind: type[_Rule], name: str, rule: Any) -> Any:
    if rule is None or isinstance(rule, kind):
        return rule
    if not callable(rule):
        raise TypeError(f"{name} is of type {type(rule).__name__}; expected a function or a {kind.__name__}")
    if is_tracing():
        import torch

        return torch.compiler.disable(_traced, reason=f"pass a warploom.{kind.__name__}, made outside")(
            kind, name, rule
        )
    return kind(rule)


def rule_arguments(score_mod: ScoreFunction, mask_mod: MaskFunction) -> tuple[str | None, str | None, list[Any]]:
    if score_mod is None and mask_mod is None:
        return None, None, []
    score, mask = _traced(ScoreMod, "score_mod", score_mod), _traced(MaskMod, "mask_mod", mask_mod)
    arrays = [array for rule in (score, mask) if rule is not None for array in rule.arrays]
    return None if score is None else score.key, None if mask is None else mask.key, arrays


def block_mask(
    like: Any,
    queries: int,
    keys: int,
    *,
    mask_mod: MaskFunction = None,
    mask: Any = None,
    batch: int = 1,
    heads: int = 1,
) -> Any:
    """Which blocks of 128 x 128 scores a rule and a mask leave empty (0), partial (1) or full (2).

    `attention` finds that out by itself at each call. Given this, with the same rule and mask, it need not.

    Args:
        like: Any array of the library and the device that the result is to have.
        batch: The batch size, if the rule or the mask depends on it. Likewise `heads`.

    Returns:
        uint8 [batch, heads, query block, key block].
    """
    if min(queries, keys, batch, heads) < 0:
        raise InvalidArgumentError(f"block_mask: the sizes are {[batch, heads, queries, keys]}; expected zero or more")
    like = like.detach() if hasattr(like, "detach") else like
    return call("block_mask", (like, batch, heads, queries, keys, mask, *rule_arguments(None, mask_mod)))
