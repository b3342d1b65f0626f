"""Says what a tape says in fewer operations. For a small network the runtime's cost for each is most of a step."""

from __future__ import annotations

import torch

from mprunner.acceleration.tape import Operation, Tape, Value, written_by

aten = torch.ops.aten


def shortened(tape: Tape, outputs: list[int]) -> tuple[list[Operation], list[int]]:
    """Return simpler operations, some no longer needed, and for each output a value with the same items in order."""
    written = written_by(tape.operations)
    operations = _with_log_softmax(tape, _with_short_views(tape), written)
    reshaped = {one.results[0]: one.reads[0] for one in operations if _only_reshapes(tape, one)}
    return operations, [at if tape.storages[at] in written else reshaped.get(at, at) for at in outputs]


def _has_same_items(tape: Tape, one: int, other: int) -> bool:
    old, new = tape.tensors[one], tape.tensors[other]
    is_same_memory = (old.data_ptr(), old.numel(), old.dtype) == (new.data_ptr(), new.numel(), new.dtype)
    return is_same_memory and old.is_contiguous() and new.is_contiguous()


def _only_reshapes(tape: Tape, operation: Operation) -> bool:
    return operation.function is aten.view.default and _has_same_items(tape, operation.reads[0], operation.results[0])


def _with_short_views(tape: Tape) -> list[Operation]:
    """Replace each chain of views that in the end only changes a shape by one view."""
    operations, chains = [], dict[int, list[int]]()  # for each view the values that it is a view of, the first first
    for operation in tape.operations:
        if operation.function.is_view and len(operation.results) == 1:
            (result,), parent = operation.results, operation.reads[0]
            chains[result] = [*chains.get(parent, ()), parent]
            source = next((at for at in chains[result] if _has_same_items(tape, at, result)), None)
            if source is not None:
                args = Value(source), list(tape.tensors[result].shape)
                operation = operation._replace(function=aten.view.default, args=args, kwargs={}, reads=(source,))
        operations.append(operation)
    return operations


def _with_log_softmax(tape: Tape, operations: list[Operation], written: set[int]) -> list[Operation]:
    """Replace `x - x.logsumexp(axis, keepdim=True)`, as `Categorical` writes it, by one operation."""
    sums = {one.results[0]: one for one in operations if one.function is aten.logsumexp.default}
    found = []
    for operation in operations:
        is_plain_difference = operation.function is aten.sub.Tensor and len(operation.reads) == len(operation.args) == 2
        total = sums.get(operation.reads[1]) if is_plain_difference and not operation.kwargs else None
        if total is not None and not written & {tape.storages[at] for at in operation.reads}:
            logits, axes, *keeps = total.args
            is_float = tape.tensors[logits.number].is_floating_point()
            if logits == operation.args[0] and len(axes) == 1 and keeps == [True] and is_float:
                args, reads = (logits, axes[0], False), operation.reads[:1]
                operation = operation._replace(function=aten._log_softmax.default, args=args, reads=reads)
        found.append(operation)
    return found
