"""Reads and checks a `prefill_router` checkpoint, and computes each target's chance of success.

The file may come from anyone. It is read as data alone, and every shape is checked here, so that a
fault refuses the config and does not wait for a turn.

It is a dict, written with `torch.save`, in which vectors and matrices are tensors of floats.
`Direct.fit` in tests/prefill/models.py makes one.

- `format_version` is 1.
- `models` has a name for each head. The config must have as many `targets`, in the same order.
- `encoder` has its `name` on Hugging Face or a folder's absolute path, its `n_layers` and
  `hidden_dim`, and `view` = "task_prompt_only". It must be a causal language model that
  `transformers` itself knows, with a chat template and unquantized safetensors weights.
- `architecture` has `activation` = "ReLU" and `ensemble_reduction` = "mean(sigmoid(logits))".
- `feature_pipeline` has `pooling` = "mean of independently standardized selected layers";
  `selected_layers`; `layer_mean` and `layer_std`, each a dict from a layer's number as a string to
  a vector; and `scaler_mean`, `scaler_scale`, `pca_mean` and `pca_components`.
- `model_state_dicts` is a list of members, each with `.weight` and `.bias` under `adapters.{i}`,
  `trunk.0` and `heads.{i}`.

A prediction goes like this:

1. The prompt goes into the chat template as one user message, with the generation prompt. Only the
   first `max_length` tokens are read.
2. The last token's state at each selected layer is standardized by that layer's mean and std. Their
   average is `h`.
3. `x = ((h - scaler_mean) / scaler_scale - pca_mean) @ pca_components.T`
4. Target `i`'s chance is the members' average of
   `sigmoid(heads.i(relu(trunk.0(relu(adapters.i(x))))))`.
5. The highest wins, and the later target on a tie.
"""

import hashlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor
from torch.nn.functional import linear, relu

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.tables import Positive, Text

_NOT_EMPTY = Meta(min_length=1)


class EncoderFields(Struct):
    """The checkpoint's description of the encoder that it was trained with."""

    name: Text
    n_layers: Positive
    hidden_dim: Positive
    view: Literal["task_prompt_only"]


class _Architecture(Struct):
    activation: Literal["ReLU"]
    ensemble_reduction: Literal["mean(sigmoid(logits))"]


class _Pipeline(Struct):
    """The checkpoint's `feature_pipeline`. Each `Any` is a tensor, which `_tensor` checks."""

    pooling: Literal["mean of independently standardized selected layers"]
    selected_layers: Annotated[list[int], _NOT_EMPTY]
    layer_mean: dict[str, Any]
    layer_std: dict[str, Any]
    scaler_mean: Any
    scaler_scale: Any
    pca_mean: Any
    pca_components: Any


class _File(Struct):
    format_version: Literal[1]
    models: Annotated[list[Any], _NOT_EMPTY]
    encoder: EncoderFields
    architecture: _Architecture
    feature_pipeline: _Pipeline
    model_state_dicts: Annotated[list[dict[str, Any]], _NOT_EMPTY]


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor


class _Scaling(NamedTuple):
    mean: Tensor
    spread: Tensor

    def applied_to(self, vector: Tensor) -> Tensor:
        """Standardize `vector`: subtract the mean, and divide by the spread."""
        return (vector - self.mean) / self.spread


class Checkpoint:
    """A trained classifier that turns an encoder's hidden states into a chance for each target.

    Two checkpoints are equal if their files have the same bytes.
    """

    def __init__(self, file: _File, digest: bytes) -> None:
        self._digest = digest
        self.encoder = file.encoder
        self.head_count = len(file.models)
        pipeline, width = file.feature_pipeline, file.encoder.hidden_dim
        _check_layers(pipeline.selected_layers, file.encoder.n_layers)
        self._layers = {
            layer: _Scaling(
                _tensor(pipeline.layer_mean.get(str(layer)), f"layer_mean.{layer}", width),
                _positive(pipeline.layer_std.get(str(layer)), f"layer_std.{layer}", width),
            )
            for layer in pipeline.selected_layers
        }
        self._scaler = _Scaling(
            _tensor(pipeline.scaler_mean, "scaler_mean", width),
            _positive(pipeline.scaler_scale, "scaler_scale", width),
        )
        self._pca_mean = _tensor(pipeline.pca_mean, "pca_mean", width)
        self._pca = _tensor(pipeline.pca_components, "pca_components", None, width)
        self._members = [
            [_layers_of(head, state, number, len(self._pca)) for head in range(self.head_count)]
            for number, state in enumerate(file.model_state_dicts)
        ]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Load the checkpoint at `path`. Raises `ConfigError` if it is missing or malformed."""
        data = _bytes_of(path)
        try:
            fields = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except Exception:  # of many types, and torch's own advice is to let the file run code
            raise _malformed("it is damaged, or holds more than tensors and plain values") from None
        try:
            return cls(msgspec.convert(fields, _File), hashlib.sha256(data).digest())
        except msgspec.ValidationError as error:
            raise _malformed(str(error).replace("`$.", "`")) from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other._digest == self._digest

    def chances(self, states: Sequence[Tensor]) -> list[float]:
        """Return each target's chance of success, given the encoder's vector at each layer."""
        layers = [scaling.applied_to(states[layer]) for layer, scaling in self._layers.items()]
        pooled = torch.stack(layers).mean(dim=0)
        features = linear(self._scaler.applied_to(pooled) - self._pca_mean, self._pca)
        logits = [[_logit(features, *head) for head in member] for member in self._members]
        chances: list[float] = torch.tensor(logits).sigmoid().mean(dim=0).tolist()
        return chances


def _logit(features: Tensor, adapter: _Linear, trunk: _Linear, head: _Linear) -> float:
    """Return one ensemble member's score for one target, by running its three linear layers."""
    adapted = relu(linear(features, *adapter))
    return float(linear(relu(linear(adapted, *trunk)), *head))


def _bytes_of(path: Path) -> bytes:
    """Return the checkpoint file's contents, or raise a `ConfigError` that says what to do."""
    try:
        if path.is_file():  # to open a pipe would wait for ever
            return path.read_bytes()
        why = "there is no such file"
    except OSError as error:
        why = f"cannot read the file: {error.strerror}"
    advice = "none is shipped, so give the path of your own, absolute or from the config's folder"
    raise ConfigError("checkpoint", f"{why}; {advice}")


def _malformed(why: str) -> ConfigError:
    """Return the error for an unusable checkpoint, with `why` and advice on saving it again."""
    advice = "save it again with `torch.save`, as shunt_trio/prefill/checkpoint.py describes"
    return ConfigError("checkpoint", f"not a usable checkpoint: {why}; {advice}")


def _check_layers(selected: list[int], count: int) -> None:
    """Raise `ConfigError` unless `selected` names distinct hidden states of `count` layers.

    There is one state more than there are layers. A negative number counts from the last.
    """
    states = count + 1
    if not all(-states <= layer < states for layer in selected):
        raise _malformed(f"`selected_layers` must be among the hidden states, 0 to {count}")
    if len(set(selected)) < len(selected):
        raise _malformed("`selected_layers` has a layer twice")


def _layers_of(
    head: int, state: dict[str, Any], member: int, inputs: int
) -> tuple[_Linear, _Linear, _Linear]:
    """Return the adapter, trunk and head layers that one member of the ensemble has for a head."""

    def layer(name: str, outputs: int | None, inputs: int) -> _Linear:
        where = f"model_state_dicts[{member}].{name}"
        weight = _tensor(state.get(f"{name}.weight"), f"{where}.weight", outputs, inputs)
        return _Linear(weight, _tensor(state.get(f"{name}.bias"), f"{where}.bias", len(weight)))

    adapter = layer(f"adapters.{head}", None, inputs)
    trunk = layer("trunk.0", None, len(adapter.bias))
    return adapter, trunk, layer(f"heads.{head}", 1, len(trunk.bias))


def _tensor(value: Any, name: str, *shape: int | None) -> Tensor:
    """Return `value` as a tensor of finite floats with this shape, or raise `ConfigError`.

    None in `shape` allows any size.
    """
    is_plain = isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu
    if not is_plain or not value.is_floating_point():
        raise _malformed(f"`{name}` is missing, or is not a tensor of floats")
    sizes = list(value.shape)
    is_shaped_so = len(sizes) == len(shape) and all(
        size > 0 and wanted in (None, size) for size, wanted in zip(sizes, shape, strict=True)
    )
    if not is_shaped_so:
        expected = ", ".join(str(size or "any") for size in shape)
        raise _malformed(f"`{name}` has the shape {sizes}, and not [{expected}]")
    tensor = value.detach().float()
    if not tensor.isfinite().all():
        raise _malformed(f"`{name}` holds a number that is not finite")
    return tensor


def _positive(value: Any, name: str, size: int) -> Tensor:
    """Return `value` as a vector of `size` numbers, or raise `ConfigError` unless all exceed 0."""
    tensor = _tensor(value, name, size)
    if not (tensor > 0).all():
        raise _malformed(f"`{name}` holds a number that is not above 0")
    return tensor
