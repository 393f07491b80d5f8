"""Give each summand that couples sites the cheapest kind of term that can hold it."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from pymc_allocations.structure.elementwise import as_whole, by_element
from pymc_allocations.structure.monomial import Unreadable
from pymc_allocations.structure.sums import SumReader
from pymc_allocations.structure.terms import Summand
from pymc_allocations.targets.factors import FactorsTerm
from pymc_allocations.targets.general import GeneralTerm
from pymc_allocations.targets.interface import Term
from pymc_allocations.targets.linear import LinearTerm

_SMALL_ARITY = 3  # Beyond it, running sums are cheaper than tables.
_MAX_LINEAR_TERMS = 12  # Each is compiled on its own.


def coupled_terms(
    reader: SumReader, summands: Sequence[Summand], compile_kwargs: Mapping[str, Any]
) -> list[Term]:
    sites, terms = reader.sites, list[Term]()

    def as_factors(candidates: Sequence[Summand], most: int) -> list[Summand]:
        by_arity, left = defaultdict(list), []
        for summand in candidates:
            by_arity[summand.dependence.widest].append(summand)
        for arity, group in sorted(by_arity.items()):
            with contextlib.suppress(Unreadable):
                if arity <= most:
                    terms.append(FactorsTerm(sites, reader.dependences, group, compile_kwargs))
                    continue
            left.extend(group)
        return left

    def as_linear(candidates: Sequence[Summand], whole: bool) -> list[Summand]:
        left = []
        for summand in candidates:
            with contextlib.suppress(Unreadable):
                if len(candidates) <= _MAX_LINEAR_TERMS:
                    form = (as_whole if whole else by_element)(reader, summand.tensor)
                    is_local = not whole and 4 * summand.dependence.widest < sites.count
                    if is_local or any(total.adds_up for total, _ in form.sums):
                        terms.append(LinearTerm(reader, summand, form, compile_kwargs))
                        continue
            left.append(summand)
        return left

    left = as_linear(as_factors(summands, _SMALL_ARITY), whole=False)
    if left := as_linear(as_factors(left, sites.count // 2), whole=True):
        terms.append(GeneralTerm(sites, left, compile_kwargs))
    return terms
