"""Walk and rebuild PyTensor graphs without recursion, which long chains of terms would exhaust."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from pytensor.graph.basic import Apply, Variable

Result = TypeVar("Result")


def parents(variable: Variable) -> Sequence[Variable]:
    return variable.owner.inputs if variable.owner else ()


def fold(
    root: Variable,
    known: dict[Variable, Result],
    rule: Callable[[Variable], Result],
    needs: Callable[[Variable], Iterable[Variable]] = parents,
) -> Result:
    """Enter `rule(variable)` in `known` for `root`, after everything that it `needs`."""
    stack = [root]
    while stack:
        variable = stack[-1]
        if variable in known:
            stack.pop()
        elif missing := [need for need in needs(variable) if need not in known]:
            stack.extend(missing)
        else:
            known[stack.pop()] = rule(variable)
    return known[root]


def substitute(
    outputs: Iterable[Variable],
    replacements: Mapping[Variable, Variable],
    rewrite: Callable[[Variable], Variable | None] = lambda _: None,
) -> list[Variable]:
    """Rebuild `outputs` with replacements, offering every variable to `rewrite` on the way.

    Parts of the graph that do not change keep their identity.
    """
    rebuilt = dict(replacements)
    nodes: dict[Apply, Apply] = {}

    def rebuild(variable: Variable) -> Variable:
        if node := variable.owner:
            if node not in nodes:
                inputs = [rebuilt[parent] for parent in node.inputs]
                same = all(new is old for new, old in zip(inputs, node.inputs, strict=True))
                nodes[node] = node if same else node.clone_with_new_inputs(inputs, strict=False)
            variable = nodes[node].outputs[variable.index]
        rewritten = rewrite(variable)
        return variable if rewritten is None else rewritten

    return [fold(output, rebuilt, rebuild) for output in outputs]
