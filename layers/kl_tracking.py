"""Makes the KL term reach the gradient exactly once, in a loss that the user puts together.

Such a loss may hold `model.losses`, `kl_divergence`, both or neither. Without the KL term, the
rates would only fall to 0. A layer cannot tell during its call what will be added to the loss
afterwards, so these functions return their tensors unchanged, and decide in the backward pass.
Under `tf.function` or `jax.jit`, they decide once, while it is traced.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_lbd.layers.noise import Tensor

Rule = Callable[[Tensor], Tensor]  # from the gradient of an output to that of the input


class TrainingStep:
    """What is known of one layer's training step, which ends with a backward pass.

    Attributes:
        follows_kl: Whether the KL term has just had a backward pass of its own.
        pending: The rules of `kl_divergence`'s results. A result that was only printed is soon
            freed, and its rule with it.
        counted: The name of the first source of the KL term that the backward pass reached.
        last_kl: The KL term of the step's last forward pass.
        is_over: Whether the backward pass has reached the layer.
    """

    def __init__(self, follows_kl: bool = False) -> None:
        self.follows_kl = follows_kl
        self.pending: weakref.WeakSet[Rule] = weakref.WeakSet()
        self.counted: str | None = None
        self.last_kl: object = None
        self.is_over = False

    @property
    def has_kl(self) -> bool:
        """Whether the user's gradient holds the KL term."""
        return bool(self.counted or self.pending or self.follows_kl)


class KlTracker:
    """A layer's state outside `BayesianModel.fit`. As a plain object, it is not saved.

    Attributes:
        network: The network that last called the layer, with its graph.
        added: The last KL term that the layer gave to `add_loss`.
        uses_sgd: Whether that network adds the term itself, and is compiled with plain SGD.
    """

    def __init__(self) -> None:
        self.network: Any = None
        self.added: Tensor | None = None
        self.uses_sgd = False
        self._step = TrainingStep()

    def step(self) -> TrainingStep:
        """Returns the current step, which is a new one if there has been a backward pass."""
        if self._step.is_over or self._step.counted:
            self._step = TrainingStep(follows_kl=not self._step.is_over)
        return self._step


def counted_once(
    kl: Tensor, trackers: Sequence[KlTracker], source: str, *, announce: bool = False
) -> Tensor:
    """Returns `kl`, with no gradient if the loss also has the term from another `source`.

    Args:
        announce: Whether the layers should expect this term in the loss. It is for a term that is
            not computed from their outputs, so that the backward pass may reach them first.
    """
    steps = [tracker.step() for tracker in trackers]

    def rule(gradient: Tensor) -> Tensor:
        # A term from the layers' own call comes before them in the backward pass. So if that has
        # reached them already, it was the pass of another loss.
        current = [step for step in steps if announce or not step.is_over]
        if other := next((x.counted for x in current if x.counted not in (None, source)), None):
            first, second = sorted([source, other])
            warnings.warn(
                f"The loss holds the KL term twice, from `{first}` and from `{second}`. Its "
                "gradient is counted once, but the loss's value is off. Leave one of them out.",
                stacklevel=2,
            )
            return ops.zeros_like(gradient)
        for step in steps:
            step.counted = source
        return gradient

    def on_record() -> None:
        for step in steps if announce else ():
            step.pending.add(rule)

    return with_gradient(kl, rule, on_record)


def never_left_out(kl: Tensor, trackers: Sequence[KlTracker]) -> tuple[Tensor, Tensor]:
    """Returns `kl`, and a zero that carries its gradient into a loss that lacks the term.

    The zero must be added to a tensor that the loss is computed from.
    """
    steps, this_kl = [tracker.step() for tracker in trackers], object()
    for step in steps:
        step.last_kl = this_kl

    def rule(gradient: Tensor) -> Tensor:
        for step in steps:
            step.is_over = True
        if any(step.has_kl or step.last_kl is not this_kl for step in steps):
            return gradient
        warnings.warn(
            "The loss lacks the KL term, which the dropout rates need. Its gradient was added for "
            "you, at the scale of a loss that is a mean over the batch. Add `sum(model.losses)` to "
            "the loss; on JAX, they come from `stateless_call(..., return_losses=True)`.",
            stacklevel=2,
        )
        return ops.ones_like(gradient)

    kl, zero = ops.unstack(with_gradient(ops.stack([kl, ops.zeros_like(kl)]), rule), 2)
    return kl, zero


def fixed_without_kl(keep: Tensor, tracker: KlTracker, message: str) -> Tensor:
    """Returns `keep`, with no gradient and a warning unless the loss has the KL term."""
    step = tracker.step()

    def rule(gradient: Tensor) -> Tensor:
        step.is_over = True
        if step.has_kl:
            return gradient
        warnings.warn(message, stacklevel=2)
        return ops.zeros_like(gradient)

    return with_gradient(keep, rule)


def with_gradient(x: Tensor, rule: Rule, on_record: Callable[[], None] = lambda: None) -> Tensor:
    """Returns `x`, and has the backward pass call `rule` if it gets there.

    `keras.ops.custom_gradient` will not do, since on JAX it runs the rule in the forward pass.

    Args:
        on_record: It is called at once, but on JAX only if `x` is being differentiated.
    """
    if keras.backend.backend() == "jax":
        import jax

        def forward(x: Tensor) -> tuple[Tensor, None]:
            on_record()
            return x, None

        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(forward, lambda _, gradient: (rule(gradient),))
        return identity(x)
    on_record()
    if keras.backend.backend() == "tensorflow":
        return ops.custom_gradient(lambda x: (ops.copy(x), rule))(x)
    x = x.clone()
    if x.requires_grad:
        x.register_hook(rule)
    return x
