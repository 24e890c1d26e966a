"""Encoders and checkpoints for the tests that need torch. None of it uses the gateway's code."""

import os
import tempfile
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="`make test-prefill` runs these")

# Before transformers reads them: no hub, and nothing of the user's own.
_HF_HOME = tempfile.TemporaryDirectory()
OFFLINE = {"HF_HUB_OFFLINE": "1"}
os.environ.update(OFFLINE, HF_HOME=_HF_HOME.name)

import transformers  # noqa: E402

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = str(Path(__file__).parents[2] / ".venv/prefill/models")
TINY_LAYERS, TINY_WIDTH, TINY_POSITIONS = 2, 16, 4096


def save_tiny_encoder(folder):
    """Random weights, for tests in which it does not matter what the model makes of a prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, cache_dir=CACHE)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=TINY_WIDTH,
        intermediate_size=32,
        num_hidden_layers=TINY_LAYERS,
        num_attention_heads=2,
        max_position_embeddings=TINY_POSITIONS,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


class Member(torch.nn.Module):
    def __init__(self, inputs, heads):
        super().__init__()
        self.adapters = torch.nn.ModuleList(torch.nn.Linear(inputs, 12) for _ in range(heads))
        self.trunk = torch.nn.Sequential(torch.nn.Linear(12, 10), torch.nn.ReLU())
        self.heads = torch.nn.ModuleList(torch.nn.Linear(10, 1) for _ in range(heads))

    def forward(self, x):
        pairs = zip(self.adapters, self.heads, strict=True)
        return torch.cat([head(self.trunk(adapter(x).relu())) for adapter, head in pairs], dim=1)


def untrained(name, n_layers=TINY_LAYERS, width=TINY_WIDTH, layers=(1, 2), heads=2):
    """A checkpoint in which no number is 0 or 1, so that each step of the arithmetic shows."""
    torch.manual_seed(1)
    return {
        "format_version": 1,
        "models": [f"head-{number}" for number in range(heads)],
        "encoder": {
            "name": str(name),
            "n_layers": n_layers,
            "hidden_dim": width,
            "view": "task_prompt_only",
        },
        "architecture": {"activation": "ReLU", "ensemble_reduction": "mean(sigmoid(logits))"},
        "feature_pipeline": {
            "pooling": "mean of independently standardized selected layers",
            "selected_layers": list(layers),
            "layer_mean": {str(layer): torch.randn(width) for layer in layers},
            "layer_std": {str(layer): torch.rand(width) + 0.5 for layer in layers},
            "scaler_mean": torch.randn(width),
            "scaler_scale": torch.rand(width) + 0.5,
            "pca_mean": torch.randn(width),
            "pca_components": torch.randn(4, width) / width**0.5,
        },
        "model_state_dicts": [Member(4, heads).state_dict() for _ in range(3)],
    }


def favouring(head, name):
    """A checkpoint that picks this head for every prompt."""
    checkpoint = untrained(name)
    for state in checkpoint["model_state_dicts"]:
        state[f"heads.{head}.bias"] += 50
    return checkpoint


class Direct:
    """The five steps, in one padded batch and through the whole language model."""

    def __init__(self, name):
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, cache_dir=CACHE)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            name, cache_dir=CACHE, dtype=torch.float32
        )

    @torch.no_grad()
    def states(self, prompts, max_length=2048):
        """By layer, prompt and dimension."""
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        batch = self._tokenizer.apply_chat_template(
            chats,
            add_generation_prompt=True,
            padding=True,
            truncation=True,
            max_length=max_length,
            return_tensors="pt",
            return_dict=True,
        )
        last = batch["attention_mask"].sum(dim=1) - 1
        hidden = self._model(**batch, output_hidden_states=True, logits_to_keep=1).hidden_states
        return torch.stack(hidden)[:, torch.arange(len(prompts)), last]

    @torch.no_grad()
    def chances(self, checkpoint, prompts, max_length=2048):
        x = _features(checkpoint["feature_pipeline"], self.states(prompts, max_length))
        total = 0
        for state in checkpoint["model_state_dicts"]:
            member = Member(x.shape[1], len(checkpoint["models"]))
            member.load_state_dict(state)
            total += member(x).sigmoid()
        return (total / len(checkpoint["model_state_dicts"])).tolist()

    def fit(self, kinds, layers):
        """A checkpoint with one head for each list of prompts, which succeeds on those alone."""
        config = self._model.config
        checkpoint = untrained(
            config.name_or_path, config.num_hidden_layers, config.hidden_size, layers, len(kinds)
        )
        states = self.states([prompt for kind in kinds for prompt in kind])
        pipeline = checkpoint["feature_pipeline"]
        pipeline["layer_mean"] = {str(layer): states[layer].mean(dim=0) for layer in layers}
        pipeline["layer_std"] = {str(layer): states[layer].std(dim=0) for layer in layers}
        h = _pooled(pipeline, states)
        scaled = (h - h.mean(dim=0)) / h.std(dim=0)
        pipeline["scaler_mean"], pipeline["scaler_scale"] = h.mean(dim=0), h.std(dim=0)
        pipeline["pca_mean"] = scaled.mean(dim=0)
        pipeline["pca_components"] = torch.linalg.svd(scaled, full_matrices=False).Vh[:4]
        x = _features(pipeline, states)
        labels = torch.eye(len(kinds))[[at for at, kind in enumerate(kinds) for _ in kind]]
        checkpoint["model_state_dicts"] = [_trained(x, labels) for _ in range(3)]
        return checkpoint


def _pooled(pipeline, states):
    layers, mean, std = (pipeline[key] for key in ("selected_layers", "layer_mean", "layer_std"))
    return sum((states[n] - mean[str(n)]) / std[str(n)] for n in layers) / len(layers)


def _features(pipeline, states):
    scaled = (_pooled(pipeline, states) - pipeline["scaler_mean"]) / pipeline["scaler_scale"]
    return (scaled - pipeline["pca_mean"]) @ pipeline["pca_components"].T


def _trained(x, labels):
    member = Member(x.shape[1], labels.shape[1])
    optimizer = torch.optim.Adam(member.parameters(), lr=0.01, weight_decay=0.05)
    for _ in range(150):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(member(x), labels).backward()
        optimizer.step()
    return member.state_dict()
