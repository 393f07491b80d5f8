"""The step for labels that interact."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from pymc.vartypes import discrete_types
from pytensor.graph.basic import Variable

from pymc_allocations.moves.joint_ball import JointBall
from pymc_allocations.moves.move import Move
from pymc_allocations.steps.base import LabelStep
from pymc_allocations.steps.blocks import Blocks, Radius, as_radii, plan_balls
from pymc_allocations.steps.chain import TUNING_INTERVAL, Plan
from pymc_allocations.targets.conditional import Conditional
from pymc_allocations.targets.interface import MAX_TILED_LABELS


class HammingBallStep(LabelStep):
    """Update blocks of labels jointly, each within a Hamming ball (Titsias and Yau 2017).

    It moves where single-site updates freeze: between near-duplicate covariates, between the
    chains of a factorial HMM, under an exact-count constraint. Blocks that form a chain are
    updated all at once, by a forward-backward pass.

    Parameters
    ----------
    vars : variable or list of variables
        Free discrete variables. Continuous variables in the list are updated by Metropolis with
        the balls summed out, tuned in warm-up.
    radius : int, range or (least, most), optional
        How many sites of a block may differ from the ball's centre; an update can change twice as
        many. Given a range or a pair, each update draws its own. By default, the largest that is
        affordable, up to the whole block.
    block_size : int, optional
        The sites in a block. Longer rows or `blocks` are cut at random in every sweep.
    blocks : int, str or list of lists of int, optional
        An axis or a dim of the labels, for one block at each of its indices; or the blocks
        themselves, as flat indices into the labels. By default they follow the model's rows, or
        are drawn afresh in every sweep with similar covariates kept together.
    **options
        `sweeps`, `collapse`, `support`, `disperse` and PyMC's usual arguments, as for `GibbsStep`.

    Examples
    --------
    >>> with pm.Model():
    ...     z = pm.Bernoulli("z", 0.05, shape=X.shape[1])
    ...     beta = pm.Normal("beta", 0, 1, shape=X.shape[1])
    ...     pm.Normal("y", X @ (z * beta), pm.HalfNormal("sigma", 2), observed=y)
    ...     idata = pm.sample(step=pa.HammingBallStep(z))
    """

    name = "hamming_ball"

    def __init__(
        self,
        vars: Variable | Sequence[Variable],
        *,
        radius: Radius | None = None,
        block_size: int | None = None,
        blocks: Blocks | None = None,
        **options: Any,
    ) -> None:
        if not (
            block_size is None or (isinstance(block_size, numbers.Integral) and block_size > 0)
        ):
            raise ValueError(f"block_size must be a positive integer, not {block_size!r}.")
        if isinstance(blocks, Iterable) and not isinstance(blocks, str):
            blocks = list(blocks)
        elif not isinstance(blocks, str | numbers.Integral | None):
            raise ValueError(f"blocks must be an axis, a dim or a list of blocks, not {blocks!r}.")
        self._radii, self._block_size, self._blocks = as_radii(radius), block_size, blocks
        super().__init__(vars, **options)

    def _sort(self, variables: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        labels = [rv for rv in variables if rv.dtype in discrete_types]
        if not labels:
            return super()._sort(variables)
        return labels, [rv for rv in variables if rv not in labels]

    def _plan(self, conditional: Conditional) -> Plan:
        sites = conditional.sites
        is_listed = not isinstance(self._blocks, str | numbers.Integral | None)
        if is_listed and len(sites.codings) < len(self._labels):
            raise ValueError(
                f"Blocks cannot mix {sites.names} with variables that have another number of "
                "values. Give those a step of their own."
            )
        ball, rows = plan_balls(conditional, self._radii, self._block_size, self._blocks)
        moves: list[Move] = [ball]
        if self._moving and sites.codings[0].rv is self._labels[0]:
            if sites.label_count > MAX_TILED_LABELS:
                raise ValueError(
                    f"{sites.names} has too many values ({sites.label_count:,}) to be summed out. "
                    f"Leave '{self._moving[0].name}' to NUTS."
                )
            moves.append(JointBall(self._moving, rows, ball.block_size, ball.radii))
        sweeps = self._sweep_count(conditional, ball.cost(conditional))
        # Unless a move of ours adapts, the rest of warm-up is for NUTS.
        interval = 1 if self._moving else TUNING_INTERVAL
        return Plan(conditional, moves, sweeps, moves_jointly=True, tuning_interval=interval)
