"""Random log densities of a grid of labels, for property tests."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from hypothesis import strategies as st

SHAPE = (2, 3)
_FIXED = np.array([[0.5, 0.0, -1.0], [0.0, 2.0, 0.25]])
_SPARSE = np.array([[1.0, 0.0, 0.0], [0.0, 0.0, 0.0], [0.5, 0.0, -1.0]])

# Each takes the labels and a parameter vector, or tensors of `SHAPE`, and returns that shape.
LEAVES = {
    "labels": lambda z, a: z * 1.0,
    "lookup": lambda z, a: a[z],
    "by column": lambda z, a: pt.outer(a, a + 1)[np.arange(3), z],
    "pair": lambda z, a: pt.outer(a, a**2)[z, z[::-1]],
    "first": lambda z, a: a[z[0, 0]] * _FIXED,
    "equal": lambda z, a: pt.eq(z, z[:, [1, 2, 0]]) * 0.7,
    "counts": lambda z, a: pt.zeros(3)[z].inc(1.0) + pt.zeros(SHAPE),
    "self": lambda z, a: z[::-1, :][0, z] * a,
    "either": lambda z, a: 1.5 * (pt.eq(z, 1) + pt.eq(z[::-1], 2)),
    "one hot": lambda z, a: (pt.extra_ops.to_one_hot(z.ravel(), 3) @ a).reshape(SHAPE),
    "free": lambda z, a: a + _FIXED,
}
UNARY = {
    "sin": pt.sin,
    "negate": lambda x: -x,
    "scale": lambda x: 0.5 * x / 3,
    "mask": lambda x: x * _FIXED,
    "reverse": lambda x: x[:, ::-1],
    "shuffle": lambda x: x.T.reshape(SHAPE),
    "take": lambda x: x[[1, 1]][:, [2, 0, 0]],
    "roll": lambda x: pt.roll(x, 1, axis=1),
    "row sum": lambda x: x.sum(1, keepdims=True) + _FIXED,
    "column max": lambda x: pt.broadcast_to(x.max(0), SHAPE),
    "mean": lambda x: x.mean() * pt.ones(SHAPE),
    "sparse right": lambda x: x @ _SPARSE,
    "sparse left": lambda x: (_SPARSE @ x.T).T,
    "dense": lambda x: (_FIXED.T @ x)[1:],
    "vector product": lambda x: (x @ np.arange(1.0, 4))[:, None] + _FIXED,
    "softmax": lambda x: pt.special.softmax(x, axis=0),
    "cumsum": lambda x: pt.cumsum(x, axis=1),
    "masked": lambda x: pt.zeros(SHAPE)[_FIXED > 0].set(x[_FIXED > 0]),
    "normal": lambda x: pm.logp(pm.Normal.dist(x, 2 + pt.sin(x)), _FIXED),
}
BINARY = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * pt.cos(y),
    "switch": lambda x, y: pt.switch(x > 0.3, x, y),
    "fixed switch": lambda x, y: pt.switch(_FIXED > 0, x, y),
    "join": lambda x, y: pt.concatenate([x[:, :1], y[:, 1:]], axis=1),
    "stack": lambda x, y: pt.stack([x[0, 0], y[1, 2], x[1].sum()]) + _FIXED,
    "set": lambda x, y: x[0].set(y[1]),
    "increment": lambda x, y: x[:, [0, 0]].inc(y[:, 1:]),
    "gather": lambda x, y: x[np.arange(2)[:, None], (y > 0.3).astype("int64")],
}
expressions = st.recursive(
    st.sampled_from(sorted(LEAVES)).map(lambda name: (name,)),
    lambda inner: (
        st.tuples(st.sampled_from(sorted(UNARY)), inner)
        | st.tuples(
            st.sampled_from(sorted(UNARY)), st.tuples(st.sampled_from(sorted(UNARY)), inner)
        )
        | st.tuples(st.sampled_from(sorted(BINARY)), inner, inner)
    ),
    max_leaves=4,
)


def random_model(expression):
    def build(name, *operands):
        if not operands:
            return LEAVES[name](z, a)
        return (UNARY | BINARY)[name](*(build(*operand) for operand in operands))

    with pm.Model() as model:
        z, a = pm.Categorical("z", [0.2, 0.3, 0.5], shape=SHAPE), pm.Normal("a", shape=3)
        pm.Potential("term", build(*expression).sum())
    return model
