"""The whole model in bfloat16."""

import math

from streamprof.predict.whatif.lives import MOMENT, Change, Life, Lives, Recorded, total


def precision(recorded: Recorded) -> Change | None:
    parameters = recorded.of("parameter")
    if 2 * total(e for e in parameters if e.event.dtype == "float32") <= total(parameters):
        return None
    what = "hold weights, state and activations in bfloat16 (check that it still converges)"
    return Change("precision", what, "model.to(torch.bfloat16)  # and its inputs", _in_bfloat16)


def _place_and_heads(life: Life) -> tuple[str, int]:
    return life.scope.removeprefix("backward/"), math.prod((life.event.shape or ())[:-2])


def _in_bfloat16(recorded: Recorded, lives: Lives) -> Lives:
    """Norms that are written out, unfused attention and transformers' losses stay in float32."""
    by_op: dict[str | None, Lives] = {}
    for life in filter(recorded.is_forward, lives):
        by_op.setdefault(life.event.op, []).append(life)
    norms = by_op.get("aten::rsqrt", [])
    losses = [
        life
        for life in by_op.get("aten::_log_softmax", [])
        if any(frame.file.endswith("loss_utils.py") for frame in recorded.frames(life))
    ]
    softmaxes = by_op.get("aten::_softmax", []) if norms and recorded.is_transformers_model else []
    wide = {life.event.stack for life in (*losses, *softmaxes)} - {None}
    norm_scopes = {f"backward/{life.scope}" for life in norms if life.scope}
    # PyTorch's own lines are in no stack, so these are known by having a matrix for each head.
    attentions = set(map(_place_and_heads, by_op.get("aten::_safe_softmax", [])))

    result = []
    for life in lives:
        stays = life.role in ("activation", "temporary") and (
            life.event.stack in wide
            or life.scope in norm_scopes
            or _place_and_heads(life) in attentions
        )
        if not (recorded.is_cast_weight(life) and life.role == "activation"):
            result.append(life if stays or life.event.dtype != "float32" else life.scaled(1 / 2))
    at = {life.start: life for life in lives}
    # A norm saves a wide copy of its input in place of the input; its result follows its rsqrt.
    result += [
        at[norm.start + 1].scaled(1 / 2).during(norm.start, norm.end)
        for norm in norms
        if norm.start + 1 in at
    ]
    result += [loss.during(loss.start, loss.start + MOMENT) for loss in losses]
    return result + [softmax.scaled(1 / 2) for softmax in softmaxes]
