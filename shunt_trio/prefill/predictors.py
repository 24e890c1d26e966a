"""Loads a checkpoint and an encoder for each `prefill_router`, and runs them in threads.

Every load reads the checkpoints, which are small. An encoder is large, so it is loaded once: all
entries that name it share it, and a reload takes it over from the config in force.
"""

import math
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from shunt_trio.config.errors import ConfigError, child, entry
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import ModelId, Prefill
from shunt_trio.prefill import THREAD_NAME

if TYPE_CHECKING:
    from shunt_trio.prefill.checkpoint import Checkpoint
    from shunt_trio.prefill.encoder import Encoder


class _EncoderKey(NamedTuple):
    name: str
    device: str | None
    cache_dir: Path | None


class LocalPredictor(NamedTuple):
    """The loaded checkpoint and encoder of one `prefill_router`.

    Two predictors are equal if they would give the same answers.
    """

    table: Prefill
    checkpoint: "Checkpoint"
    encoder_key: _EncoderKey
    encoder: "Encoder"

    async def predict(self, prompt: str) -> list[float] | str:
        """Return each target's chance of success on `prompt`, or a phrase that says why that
        failed.

        On a timeout this returns at once, and the thread ends at the model's next step.
        """
        import trio  # here, as `shunt check` needs this file and no event loop

        with trio.move_on_after(self.table.timeout_ms / 1000):
            try:
                chances = await trio.to_thread.run_sync(
                    self._chances,
                    prompt,
                    limiter=self.encoder.one_at_a_time,
                    abandon_on_cancel=True,
                    thread_name=THREAD_NAME,
                )
            except Exception as error:  # its text may quote the prompt
                return f"it raised {type(error).__name__}"
            return "it gave no number" if any(map(math.isnan, chances)) else chances
        return "it took longer than `timeout_ms`; raise that, or lower `max_length`"

    def _chances(self, prompt: str) -> list[float]:
        """Run the encoder on `prompt`, and return each target's chance of success. This blocks."""
        return self.checkpoint.chances(self.encoder.states(prompt, self.table.max_length))


Predictors = Mapping[ModelId, LocalPredictor]


def load_predictors(
    config: Config,
    path: Path,
    in_force: Predictors | None = None,
    say: Callable[[str], object] = lambda line: None,
) -> Predictors:
    """Load a predictor for each `prefill_router` in `config`, and return them by model id.

    Relative paths start from the folder of `path`, the config file. Encoders of the predictors
    `in_force` are reused, and `say` is told of each new one. This blocks, so an event loop must
    call it in a thread.
    """
    encoders = {each.encoder_key: each.encoder for each in (in_force or {}).values()}
    loaded = {}
    for model in config.models.values():
        if isinstance(model.router, Prefill):
            try:
                predictor = _load_in_time(model.router, path.parent, dict(encoders), say)
            except ConfigError as error:
                where = child(f"{entry('models', model.id)}.router", error.where)
                raise ConfigError(str(path), f"{where}: {error.problem}") from None
            loaded[model.id] = predictor
            encoders[predictor.encoder_key] = predictor.encoder
    return loaded


def _load_in_time(
    table: Prefill,
    folder: Path,
    encoders: Mapping[_EncoderKey, "Encoder"],
    say: Callable[[str], object],
) -> LocalPredictor:
    """Load one predictor, or raise `ConfigError` if that takes over `load_timeout_ms`.

    Nothing can interrupt a load, so it runs in a thread of its own, which may be left behind.
    """
    outcome: list[LocalPredictor | Exception] = []

    def load() -> None:
        try:
            outcome.append(_load(table, folder, encoders, say))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=load, name=THREAD_NAME, daemon=True)
    thread.start()
    thread.join(min(table.load_timeout_ms / 1000, threading.TIMEOUT_MAX))
    if not outcome:
        advice = "raise this if it is still being downloaded"
        raise ConfigError("load_timeout_ms", f"the model did not load in time; {advice}")
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def _load(
    table: Prefill,
    folder: Path,
    encoders: Mapping[_EncoderKey, "Encoder"],
    say: Callable[[str], object],
) -> LocalPredictor:
    """Read a router's checkpoint, load its encoder or reuse one, and return their predictor.

    Relative paths start at `folder`, and `say` reports progress. Raises `ConfigError` if either
    cannot be loaded, or if the checkpoint does not fit the encoder or the targets.
    """
    try:
        from shunt_trio.prefill.checkpoint import Checkpoint
        from shunt_trio.prefill.encoder import Encoder
    except (ImportError, OSError) as error:  # the config has checked that they are installed
        problem = f"its libraries are broken ({error}); install `shunt-trio[prefill]` afresh"
        raise ConfigError("type", problem) from None

    def located(path: str) -> Path:
        return folder / os.path.expanduser(path)  # noqa: PTH111 - `Path`'s raises on an odd user

    checkpoint = Checkpoint.read(located(table.checkpoint))
    if checkpoint.head_count != len(table.targets):
        problem = f"expected {checkpoint.head_count}, one for each head of the checkpoint"
        raise ConfigError("targets", problem)
    wanted, cache_dir = checkpoint.encoder, located(table.cache_dir) if table.cache_dir else None
    key = _EncoderKey(wanted.name, table.device, cache_dir)
    if key not in encoders:
        say(f"loading the encoder {wanted.name!r}, and downloading it if need be")
    encoder = encoders.get(key) or Encoder(*key)
    if encoder.shape != (wanted.n_layers, wanted.hidden_dim):
        problem = (
            f"it has `n_layers` and `hidden_dim` {wanted.n_layers, wanted.hidden_dim}, but"
            f" {wanted.name!r} has {encoder.shape}; name the encoder that it was trained with"
        )
        raise ConfigError("checkpoint", problem)
    return LocalPredictor(table, checkpoint, key, encoder)
