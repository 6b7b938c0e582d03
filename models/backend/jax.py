"""The JAX backend. The code sees the whole batch however it is spread over devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import keras
import numpy as np
from jax.experimental.sparse import BCOO
from jax.scipy.special import gammaln
from keras import tree
from scipy.sparse import coo_array

from keras_lbd.layers.graph import nested_layers
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.backend.base import Backend, Function

_TRACED_SIZE = 256  # for an axis of any size; nothing is computed, and it can be halved often
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint")
_RESHAPES = ("convert_element_type", "copy", "reshape", "squeeze")


class JaxBackend(Backend):
    """Adds what needs JAX itself."""

    @property
    def widest_float(self) -> str:  # type: ignore[override]
        """It is float64 only if the user has set `JAX_ENABLE_X64`."""
        return jax.dtypes.canonicalize_dtype("float64").name

    def trace(self, function: Function, specs: Sequence[Any], model: keras.Model) -> Function:
        counts, seeds = (_positions_of_scalars(specs, dtype) for dtype in ("int32", "int64"))

        # The weights are arguments, or XLA would keep those of the first call.
        def stateless(values: Sequence[Tensor], *arguments: Any) -> Any:
            with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
                return function(*arguments)

        # XLA takes no text, and would round float64 inputs before their offsets are subtracted.
        is_plain = all(spec.dtype not in ("float64", "string") for spec in tree.flatten(specs))
        if is_plain and all(layer.supports_jit for layer in nested_layers(model)):
            stateless = jax.jit(stateless, static_argnums=[1 + index for index in counts])

        def run(*arguments: Any) -> Any:
            given = (
                np.uint32(int(x) % 2**32) if i in seeds else x for i, x in enumerate(arguments)
            )
            return stateless([variable.value for variable in model.variables], *given)

        return run

    def with_dense_batches(self, step_function: Function) -> Function:
        def step(state: Any, batches: Any) -> Any:
            dense = (jax.tree.map(_dense, batch, is_leaf=_is_sparse) for batch in batches)
            return step_function(state, dense)

        return step

    def gpu_name(self) -> str | None:
        device = jax.devices()[0]
        return None if device.platform == "cpu" else device.device_kind

    def log_gamma(self, x: Tensor) -> Tensor:
        return gammaln(x)

    def final_activation(self, function: Function, inputs: Sequence[Any]) -> str | None:
        """JAX has no primitive for softmax, so this looks for `exp(x) / sum(exp(x), axis=-1)`."""
        specs = [
            jax.ShapeDtypeStruct([size or _TRACED_SIZE for size in x.shape], x.dtype)
            for x in inputs
        ]
        with keras.StatelessScope():  # so that no traced value is left in a variable
            (last,) = _output_nodes(jax.make_jaxpr(function)(*specs).jaxpr, [])
        if last.name == "logistic":
            return "sigmoid"
        if last.name != "div":
            return None
        exponential, total = last.inputs
        while total.name == "broadcast_in_dim":
            total = total.inputs[0]
        is_softmax = (
            (exponential.name, total.name) == ("exp", "reduce_sum")
            and total.inputs[0] is exponential
            and tuple(total.params["axes"])
            == (total.rank,)  # the one axis that it lost was the last
        )
        return "softmax" if is_softmax else None


def _positions_of_scalars(specs: Sequence[Any], dtype: str) -> list[int]:
    is_scalar = (not tree.is_nested(x) and not x.shape and x.dtype == dtype for x in specs)
    return [position for position, found in enumerate(is_scalar) if found]


def _is_sparse(x: Any) -> bool:
    return isinstance(x, BCOO)


def _dense(x: Any) -> Any:
    """Densifies with SciPy, since JAX would compile again for each number of entries."""
    if not (_is_sparse(x) and x.ndim == x.n_sparse == 2):
        return x
    return coo_array((np.asarray(x.data), tuple(np.asarray(x.indices).T)), x.shape).toarray()


class _Node(NamedTuple):
    """The primitive that made a value, with its parameters and the nodes of its inputs."""

    name: str
    params: dict[str, Any]
    inputs: list["_Node"]
    rank: int


def _output_nodes(jaxpr: Any, arguments: Sequence[_Node]) -> list[_Node]:
    """Returns the nodes of a jaxpr's outputs. It follows calls, and skips reshapes and casts."""
    nodes = dict(zip(map(id, jaxpr.invars), arguments, strict=False))

    def nodes_of(variables: Sequence[Any]) -> list[_Node]:
        return [nodes.get(id(x), _Node("input", {}, [], 0)) for x in variables]

    for equation in jaxpr.eqns:
        name, params, inputs = equation.primitive.name, equation.params, nodes_of(equation.invars)
        if name in _CALLS:
            called = params.get("jaxpr") or params["call_jaxpr"]
            outputs = _output_nodes(getattr(called, "jaxpr", called), inputs)
        elif name in _RESHAPES:
            outputs = inputs[:1]
        else:
            ranks = (getattr(x.aval, "ndim", 0) for x in equation.outvars)
            outputs = [_Node(name, params, inputs, rank) for rank in ranks]
        nodes.update(zip(map(id, equation.outvars), outputs, strict=True))
    return nodes_of(jaxpr.outvars)
