"""Loads and runs the language model that turns a prompt into vectors.

Its name comes from a checkpoint, and so from anyone. Only classes that `transformers` itself has
are used, with weights from safetensors files: nothing that is downloaded is run.
"""

import os
import threading
from pathlib import Path
from typing import Any

# Before the libraries read them. Without the first they call the hub even for a model on the disk,
# and without the second they ask a service there to convert a model that has only pickles.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"

import torch
import transformers
import trio
from torch import Tensor

from shunt_trio.config.errors import ConfigError
from shunt_trio.text import printable

_MOST_CHARS_PER_TOKEN = 64
# A load that ran out of time goes on, and transformers cannot load two models at once.
_LOADING = threading.Lock()

# These write straight to the terminal, and so could wait for ever on one that is paused.
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity(transformers.logging.CRITICAL)


class Encoder:
    """A language model from Hugging Face, used only for its hidden states.

    Creating one loads the model, and downloads it if need be. That blocks, and raises `ConfigError`
    if it fails.
    """

    def __init__(self, name: str, device: str | None, cache_dir: Path | None) -> None:
        self.one_at_a_time = trio.CapacityLimiter(1)  # for whoever calls `states`
        device = _choose_device(device)
        try:
            with _LOADING:
                try:  # from the disk first, so that a start needs no network
                    self._load(name, device, cache_dir=cache_dir, local_files_only=True)
                except Exception:
                    self._load(name, device, cache_dir=cache_dir)
        except Exception as error:  # transformers has no error type of its own
            why = printable(str(error).strip().partition("\n")[0], 300) or type(error).__name__
            advice = (
                "check `encoder.name`, `cache_dir` and the network. It must be a causal language"
                " model with a chat template and safetensors weights, and no code of its own"
            )
            problem = f"cannot load its encoder {name!r} ({why}); {advice}"
            raise ConfigError("checkpoint", problem) from None
        config = self._model.config.get_text_config()
        self.shape: tuple[int, int] = (config.num_hidden_layers, config.hidden_size)
        self._positions: int | None = getattr(config, "max_position_embeddings", None)
        for module in self._model.modules():
            module.register_forward_pre_hook(_stop_if_cancelled)

    def _load(self, name: str, device: str, **where: Any) -> None:
        """Load the tokenizer and the model onto `device`, without running code that they bring.

        `where` tells transformers where to look for the files. Raises `ValueError` if the model is
        quantized, has no chat template or lacks some weights.
        """
        where["trust_remote_code"] = False
        # A model's config can also ask for code as a "kernel": by name, or by its quantization.
        config = transformers.AutoConfig.from_pretrained(name, **where)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantized")
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, **where)
        self._tokenizer.truncation_side = "right"
        if not self._tokenizer.chat_template:
            raise ValueError("it has no chat template")
        self._render("")
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            use_safetensors=True,
            attn_implementation=None,
            experts_implementation=None,
            dtype=torch.float32 if device == "cpu" else "auto",
            output_loading_info=True,
            **where,
        )
        if report["missing_keys"]:  # transformers has filled them with noise
            raise ValueError("some of its weights are missing")
        self._model = model.base_model.to(device).eval()  # less the layer that predicts words

    def _render(self, prompt: str) -> str:
        """Return `prompt` as a user's message in the model's chat template, ready to tokenize."""
        text: str = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
        return text

    def states(self, prompt: str, max_length: int) -> list[Tensor]:
        """Run the model on `prompt`, and return the last token's vector at each layer.

        Only the first `max_length` tokens are read. This must be called through `trio.to_thread`.
        """
        length = min(max_length, self._positions or max_length)
        # The tokenizer reads all that it is given before it cuts, and cannot be interrupted.
        text = self._render(prompt[: length * _MOST_CHARS_PER_TOKEN])
        tokens = self._tokenizer(text, truncation=True, max_length=length, return_tensors="pt")
        with torch.inference_mode():
            output = self._model(
                tokens["input_ids"].to(self._model.device),
                output_hidden_states=True,
                use_cache=False,
            )
        return [state[0, -1].float().cpu() for state in output.hidden_states]


def _stop_if_cancelled(module: object, inputs: object) -> None:
    """Raise `trio.Cancelled` if the turn has stopped waiting. It runs before each model step."""
    trio.from_thread.check_cancelled()


def _choose_device(wanted: str | None) -> str:
    """Return the device `wanted`, or by default the first of CUDA, MPS and CPU that is there.

    Raises `ConfigError` if `wanted` is not on this machine.
    """
    numbered = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    has = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    devices = [name for name, is_there in has.items() if is_there] + numbered
    if wanted and wanted not in devices:
        problem = f"torch finds no such device here; expected one of {', '.join(devices)}"
        raise ConfigError("device", problem)
    return wanted or devices[0]
