"""The train step: one pure function of state and batch, built without data, files or devices."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from flaxmodels.configs.run import RunConfig
from flaxmodels.errors import UserError
from flaxmodels.ops import compiler, tpu
from flaxmodels.sharding import param_shardings
from flaxmodels.train.data.layout import BatchLayout
from flaxmodels.train.data.rows import Row
from flaxmodels.train.frozen import Frozen
from flaxmodels.train.lora import Lora
from flaxmodels.train.model_configs import model_config
from flaxmodels.train.objectives import (
    Objective,
    SpecialTokens,
    TextObjective,
    make_objective,
    sown,
)
from flaxmodels.train.objectives.base import BASE, Batch, Params, Terms, with_layer_settings
from flaxmodels.train.optimizer import learning_rate, update_direction
from flaxmodels.train.planning.fitting import fastest_that_fits, usable_bytes
from flaxmodels.train.planning.memory import MemoryEstimate, table_gradient_bytes

_INIT_STREAM, _DROPOUT_STREAM, _LORA_STREAM = range(3)
# Beyond this share of a device's memory, the tables' gradients are reduced in each micro-batch.
_TABLE_SUMS_SHARE = 0.1


@struct.dataclass
class TrainState:
    """`step` counts the batches seen. `params` are float32, whatever the compute dtype."""

    step: Any
    params: Any
    optimizer: Any
    frozen: Any


class TrainStep:
    """`step(state, batch)` returns the next state and the metrics, and donates `state`.

    Args:
        config: the run's settings, with `steps` set.
        mesh: of real, compile-only or abstract devices, with axes (replica, fsdp, tensor).
        objective: by default the config's, on the model that the config describes.
        batch: the largest batch, or its shapes, if the objective learns from records. Without it
            such a step's memory is unknown, so `auto` neither recomputes nor unrolls.

    Attributes:
        config: as given, but with the `remat` and `unroll` that `auto` has chosen.
        sums_tables_locally: whether each device adds up its own gradients for the embedding tables
            over the micro-batches, so that they cross devices once a step.
    """

    def __init__(
        self,
        config: RunConfig,
        mesh: Mesh | AbstractMesh,
        objective: Objective | None = None,
        batch: Batch | None = None,
    ) -> None:
        if config.steps is None:
            raise UserError("The schedule needs steps: epochs are known only with the data.")
        self.config, self.mesh, self.steps = config, mesh, config.steps
        self.objective = objective or make_objective(config, model_config(config), SpecialTokens())
        self.layout = BatchLayout(config.batch_size, config.accumulation, mesh)
        self._direction = update_direction(config.optimizer)
        self.lora, self.frozen_models = None, self.objective.frozen_models()
        if config.lora.rank and config.init:
            self.lora = Lora(config.lora, self.objective.model)
            self.frozen_models |= {BASE: Frozen(config.init, self.lora.base_model)}

        frozen = {name: each.shapes() for name, each in self.frozen_models.items()}
        shapes = dataclasses.replace(jax.eval_shape(self._fresh_state, None), frozen=frozen)
        self._shardings = param_shardings(shapes, mesh)
        self.abstract_state: TrainState = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            self._shardings,
        )
        self._fit_to_memory(batch)
        self._device = mesh.abstract_mesh.abstract_device
        everywhere = NamedSharding(mesh, PartitionSpec())
        options = compiler.options("training", self._device)
        self.jitted = jax.jit(
            self._on_mesh(self._update),
            out_shardings=(self._shardings, everywhere),
            donate_argnums=0,
            compiler_options=options,
        )
        self.evaluate = jax.jit(
            self._on_mesh(self._evaluate), out_shardings=everywhere, compiler_options=options
        )

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Any]]:
        return self.jitted(state, batch)

    @functools.cached_property
    def abstract_batch(self) -> Batch:
        examples = self._random_examples(range(self.layout.rows), seed=0)
        return self.layout.abstract(self._on_text.collate(examples))

    def lower(self, platform: str | None = None, batch: Batch | None = None) -> jax.stages.Lowered:
        """The step, lowered for the mesh's devices. An abstract mesh needs its `platform`.

        An objective that learns from records needs a `batch`, or its shapes.
        """
        traced = self.jitted.trace(self.abstract_state, batch or self.abstract_batch)
        return traced.lower(lowering_platforms=(platform,) if platform else None)

    def init_state(self, params: Params | None = None) -> TrainState:
        """The state at step 0, born sharded, from the seed or from the model's `params`."""
        shardings = dataclasses.replace(self._shardings, frozen={})
        options = compiler.options("initialization", self._device)
        fresh = jax.jit(self._fresh_state, out_shardings=shardings, compiler_options=options)
        state = fresh(params)
        base = self.lora.base_of(params) if self.lora and params else params
        return dataclasses.replace(state, frozen=self.frozen(base))

    def frozen(self, base: Params | None = None) -> Params:
        """The frozen weights, which a restored state lacks: all but a given `base` are read."""
        weights = {}
        for name, each in self.frozen_models.items():
            given = base if name == BASE else None
            weights[name] = each.held(given or each.read(self.mesh, self.config.seed))
        return jax.device_put(weights, self._shardings.frozen)

    def random_batch(self, seed: int = 0) -> Batch:
        """A batch of random ids, with one document in each row."""
        examples = self._random_examples(self.layout.local_rows(), seed)
        return self.layout.assemble(examples, self._on_text.collate)

    def _fit_to_memory(self, batch: Batch | None) -> None:
        """Makes the choices that trade memory for speed."""
        config, usable = self.config, usable_bytes(self.mesh)
        has_room = not usable or table_gradient_bytes(self) <= _TABLE_SUMS_SHARE * usable
        self.sums_tables_locally = config.accumulation > 1 and self.layout.shards > 1 and has_room
        self.memory = MemoryEstimate(self, batch)
        if not (batch or isinstance(self.objective, TextObjective)):
            usable = 0
        remat, unroll = fastest_that_fits(config, self.mesh, self.memory, usable)
        self.config = dataclasses.replace(config, remat=remat, unroll=unroll)  # type: ignore[arg-type]
        if usable and self.config != config:
            self.objective = copy.copy(self.objective)
            self.objective.model = with_layer_settings(self.objective.model, remat, unroll)

    @property
    def _on_text(self) -> TextObjective:
        if not isinstance(self.objective, TextObjective):
            raise UserError(
                f"The batches of {self.config.objective.name} take their shapes from its records, "
                "so it cannot be sized without them."
            )
        return self.objective

    def _random_examples(self, indices: Any, seed: int) -> list[Any]:
        length, vocab_size = self.config.data.length, self.objective.model.config.vocab_size

        def example(index: int) -> Any:
            rng = np.random.default_rng((seed, index))
            row = Row(
                rng.integers(vocab_size, size=length, dtype=np.int32), np.ones(length, np.int32)
            )
            return self._on_text.example(row, index, rng)

        return [example(index) for index in indices]

    def _on_mesh(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def traced(*args: Any) -> Any:
            mesh = self.mesh.abstract_mesh
            with jax.sharding.use_abstract_mesh(mesh), tpu.configured(self.config.tpu):
                return function(*args)

        return traced

    def _key(self, stream: int) -> jax.Array:
        return jax.random.fold_in(jax.random.key(np.uint32(self.config.seed)), stream)

    def _fresh_state(self, loaded: Params | None) -> TrainState:
        params = self.objective.init(self._key(_INIT_STREAM), loaded)
        if self.lora:
            params = self.lora.init(self._key(_LORA_STREAM), params)
        params = jax.tree.map(lambda x: x.astype(jnp.float32), params)
        optimizer = self._direction.init(params)
        return TrainState(jnp.zeros((), jnp.int32), params, optimizer, {})

    def gradients(self, state: TrainState, batch: Batch, keys: jax.Array) -> tuple[Params, Terms]:
        """Of the trained weights, with the terms' sums. `keys` has one for each micro-batch."""

        def whole(trained: Params) -> Params:
            if self.sums_tables_locally:
                trained = self.objective.with_tables(trained)
            return self._whole(trained, state.frozen)

        # The gradients of the weights that LoRA freezes have no use, so they are never computed.
        params, to_trained = jax.vjp(whole, state.params)
        gradients, sums = self.objective.gradients(params, state.frozen, batch, keys)
        return to_trained(gradients)[0], sums

    def _whole(self, trained: Params, frozen: Params) -> Params:
        return self.lora.adapted(trained, frozen[BASE]) if self.lora else trained

    def _update(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Any]]:
        settings = self.config.optimizer
        key = jax.random.fold_in(self._key(_DROPOUT_STREAM), state.step)
        keys = jax.random.split(key, self.config.accumulation)
        gradients, sums = self.gradients(state, batch, keys)
        gradients = jax.lax.with_sharding_constraint(gradients, self._shardings.params)
        weights = self.objective.weights(batch)
        if sown.TERM in sums:
            weights = weights | {sown.TERM: jnp.int32(self.config.accumulation)}
        loss, norm = self.objective.total(sums, weights), optax.tree.norm(gradients)
        if settings.clip_norm is not None:
            gradients = optax.tree.scale(jnp.minimum(1, settings.clip_norm / norm), gradients)

        rate = learning_rate(settings, self.steps, state.step)
        direction, optimizer = self._direction.update(gradients, state.optimizer, state.params)
        params = optax.tree.add_scale(state.params, -rate, direction)
        finite = jnp.isfinite(loss) & jnp.isfinite(norm)
        params, optimizer = jax.tree.map(
            functools.partial(jnp.where, finite),
            (params, optimizer),
            (state.params, state.optimizer),
        )
        metrics = {"loss": loss, "gradient_norm": norm, "learning_rate": rate, "finite": finite}
        metrics |= {"sums": sums, "weights": weights, "counts": self.objective.counts(batch)}
        return TrainState(state.step + 1, params, optimizer, state.frozen), metrics

    def _evaluate(self, state: TrainState, batch: Batch) -> tuple[Terms, Terms, Batch]:
        """Each term's sum and weight, and the predictions, without dropout."""
        params = self._whole(state.params, state.frozen)
        sums, predictions = self.objective.evaluate(params, state.frozen, batch)
        return sums, self.objective.weights(batch), predictions
