"""Loading and running a checkpoint and its encoder, with a tiny encoder of random weights."""

import json
import os
import shutil
import sys
import threading
from contextlib import contextmanager

import pytest
import trio

from shunt_trio.config.errors import ConfigError
from shunt_trio.config.load import parse
from shunt_trio.prefill.predictors import load_predictors
from tests.cli.commands import User
from tests.prefill.models import (
    OFFLINE,
    TINY_POSITIONS,
    TINY_WIDTH,
    Direct,
    favouring,
    save_tiny_encoder,
    torch,
    untrained,
)
from tests.routing.rig import UPSTREAMS, Rig
from tests.support import configs
from tests.support.anthropic_api import Anthropic
from tests.support.configs import CAPABLE, EFFICIENT, router
from tests.support.conversation import headers, request
from tests.support.process import PATIENCE
from tests.support.upstream import Answer

AT = "models['claude-auto'].router"


def prefill(id="claude-auto", **keys):
    keys = {"targets": [CAPABLE, EFFICIENT], "checkpoint": "router.pt"} | keys
    return router("prefill_router", id, **keys)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_encoder(folder)
    return folder


@pytest.fixture
def own(tiny, tmp_path):
    """A copy of the encoder, for a test to spoil."""
    return shutil.copytree(tiny, tmp_path / "encoder")


class Folder:
    """Of a config and its checkpoint."""

    def __init__(self, path):
        self.config, self.checkpoint = path / "shunt.toml", path / "router.pt"

    def load(self, checkpoint=None, text=None, **keys):
        if checkpoint:
            torch.save(checkpoint, self.checkpoint)
        return load_predictors(parse(text or prefill(**keys), {}), self.config)

    def predictor(self, checkpoint, **keys):
        return self.load(checkpoint, **keys)["claude-auto"]

    def refusal(self, checkpoint=None, **keys):
        with pytest.raises(ConfigError) as caught:
            self.load(checkpoint, **keys)
        return str(caught.value).removeprefix(f"{self.config}: {AT}.")

    def rig(self, checkpoint, **keys):
        rig = Rig(prefill(**keys))
        rig.gateway.adopt(rig.gateway.runtime.config, self.load(checkpoint, **keys))
        return rig


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


# The arithmetic


@pytest.mark.parametrize("layers", [(0,), (2, 1), (-1, 0)])
async def test_each_step_agrees_with_a_direct_computation(folder, tiny, layers):
    checkpoint, prompts = untrained(tiny, layers=layers, heads=3), ["Hello.", "Two\nlines, café."]
    predictor = folder.predictor(checkpoint, targets=["a", "b", "c"])
    for prompt, expected in zip(prompts, Direct(tiny).chances(checkpoint, prompts), strict=True):
        assert await predictor.predict(prompt) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "read"),
    [({"max_length": 50}, 50), ({}, 2048), ({"max_length": 2**64 - 1}, TINY_POSITIONS)],
)
async def test_a_long_prompt_is_cut_at_max_length_or_the_models_limit(folder, tiny, keys, read):
    checkpoint, prompt = untrained(tiny), " ".join(map(str, range(5000)))
    chances = await folder.predictor(checkpoint, **keys).predict(prompt)
    [expected], [shorter] = (
        Direct(tiny).chances(checkpoint, [prompt], n) for n in (read, read - 1)
    )
    assert chances == pytest.approx(expected, abs=1e-6)
    assert chances != pytest.approx(shorter, abs=1e-6)


# A bad checkpoint

PIPELINE, MEMBER = "feature_pipeline/", "model_state_dicts/1/"
ONES = torch.ones(TINY_WIDTH)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("format_version", 2, "`format_version`"),
        ("format_version", None, "`format_version`"),
        ("models", [], "`models`"),
        ("encoder/name", " ", "`encoder.name`"),
        ("encoder/n_layers", "2", "`encoder.n_layers`"),
        ("encoder/view", "whole_history", "`encoder.view`"),
        ("architecture/activation", "GELU", "`architecture.activation`"),
        ("architecture/ensemble_reduction", "max", "`architecture.ensemble_reduction`"),
        (PIPELINE + "pooling", "last", "`feature_pipeline.pooling`"),
        (PIPELINE + "selected_layers", [], "selected_layers`"),
        (PIPELINE + "selected_layers", [1, 1], "a layer twice"),
        (PIPELINE + "selected_layers", [3], "0 to 2"),
        (PIPELINE + "layer_mean/2", None, "`layer_mean.2` is missing"),
        (PIPELINE + "layer_mean/2", torch.ones(3), "the shape [3], and not [16]"),
        (PIPELINE + "layer_std/1", ONES * 0, "`layer_std.1` holds a number that is not above 0"),
        (PIPELINE + "scaler_mean", ONES / 0, "`scaler_mean` holds a number that is not finite"),
        (PIPELINE + "scaler_mean", [1.0] * TINY_WIDTH, "not a tensor"),
        (PIPELINE + "scaler_mean", ONES.to_sparse(), "not a tensor"),
        (PIPELINE + "scaler_mean", ONES.to("meta"), "not a tensor"),
        (PIPELINE + "scaler_scale", -ONES, "`scaler_scale` holds a number that is not above 0"),
        (PIPELINE + "pca_mean", None, "`pca_mean`"),
        (PIPELINE + "pca_components", ONES, "and not [any, 16]"),
        (PIPELINE + "pca_components", torch.ones(5, TINY_WIDTH), "adapters.0.weight` has the"),
        ("model_state_dicts", [], "`model_state_dicts`"),
        (MEMBER + "adapters.1.weight", None, "`model_state_dicts[1].adapters.1.weight` is missing"),
        (MEMBER + "trunk.0.bias", torch.ones(3), "trunk.0.bias` has the shape"),
        (MEMBER + "heads.0.weight", torch.ones(2, 10), "and not [1, 10]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named_with_the_next_step(folder, tiny, path, value, words):
    checkpoint = inner = untrained(tiny)
    *parents, last = path.split("/")
    for name in parents:
        inner = inner[int(name) if isinstance(inner, list) else name]
    inner[last] = value
    if value is None:
        del inner[last]
    message = folder.refusal(checkpoint)
    assert message.startswith("checkpoint: ") and words in message and "save it again" in message


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_that_is_cut_short_is_refused(folder, tiny, kept):
    torch.save(untrained(tiny), folder.checkpoint)
    os.truncate(folder.checkpoint, int(folder.checkpoint.stat().st_size * kept))
    assert "it is damaged" in folder.refusal()


@pytest.mark.parametrize("make", [lambda path: None, os.mkdir, os.mkfifo])
def test_without_a_file_the_error_says_that_none_is_shipped(folder, make):
    make(folder.checkpoint)
    assert folder.refusal().startswith("checkpoint: there is no such file; none is shipped")


def test_there_must_be_a_target_for_each_head(folder, tiny):
    assert folder.refusal(untrained(tiny, heads=3)).startswith("targets: expected 3, one for each")


@pytest.mark.parametrize("shape", [{"n_layers": 3}, {"width": 8}])
def test_the_encoder_must_have_the_shape_that_the_checkpoint_gives(folder, tiny, shape):
    assert "has (2, 16); name the encoder that" in folder.refusal(untrained(tiny, **shape))


def test_a_device_that_is_not_there_is_refused_with_those_that_are(folder, tiny):
    message = folder.refusal(untrained(tiny), device="cuda:99")
    assert message.startswith("device: torch finds no such device") and "cpu" in message


# Data, never code


def test_a_checkpoint_cannot_run_code(folder, tiny, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    message = folder.refusal(untrained(tiny) | {"more": MakesFolder()})
    assert "more than tensors and plain values" in message and not (tmp_path / "ran").exists()


def edit_config(encoder, **changes):
    path = encoder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_encoder_cannot_bring_code(folder, own, tmp_path):
    (own / "mine.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    edit_config(own, model_type="mine", auto_map={"AutoConfig": "mine.Config"})
    assert "no code of its own" in folder.refusal(untrained(own))
    assert not (tmp_path / "ran").exists()


async def test_a_kernel_that_an_encoder_names_is_not_fetched(folder, tiny, own):
    edit_config(own, attn_implementation="nobody/kernel")
    plain, naming = (folder.predictor(untrained(each)) for each in (tiny, own))
    assert await naming.predict("Hello.") == pytest.approx(await plain.predict("Hello."))


def pickle_the_weights(encoder):
    from safetensors.torch import load_file

    torch.save(load_file(encoder / "model.safetensors"), encoder / "pytorch_model.bin")
    (encoder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (pickle_the_weights, "no file named model.safetensors"),
        (lambda own: edit_config(own, quantization_config={"quant_method": "mxfp4"}), "quantized"),
        (lambda own: edit_config(own, num_hidden_layers=3), "weights are missing"),
        (lambda own: (own / "chat_template.jinja").unlink(), "it has no chat template"),
        (lambda own: (own / "chat_template.jinja").write_text("{% if"), "end of template"),
        (lambda own: os.truncate(own / "model.safetensors", 9), "header"),
    ],
    ids=["pickle", "quantized", "incomplete", "no template", "bad template", "cut"],
)
def test_an_encoder_that_cannot_be_used_is_refused_with_the_cause(folder, own, spoil, words):
    spoil(own)
    message = folder.refusal(untrained(own))
    assert message.startswith("checkpoint: cannot load its encoder") and words in message


# Threads and deadlines


class Gate:
    """Stops the model at its first step, until it is opened."""

    def __init__(self):
        self.opened, self.arrivals, self.steps = threading.Event(), threading.Semaphore(0), []

    def __call__(self, module, inputs):
        self.steps.append(type(module).__name__)
        if self.steps[-1] == "LlamaModel":
            self.arrivals.release()
            assert self.opened.wait(PATIENCE)

    async def reached(self):
        assert await trio.to_thread.run_sync(lambda: self.arrivals.acquire(timeout=PATIENCE))


@contextmanager
def before_each_step(hook):
    with torch.nn.modules.module.register_module_forward_pre_hook(hook):
        yield hook


async def test_other_turns_stream_while_the_model_works_on_one_prompt_at_a_time(folder, tiny):
    rig, routes = folder.rig(favouring(1, tiny)), []

    async def predicted(session):
        routes.append(await rig.route("", session))

    with before_each_step(Gate()) as gate:
        async with trio.open_nursery() as nursery:
            for session in "abc":
                nursery.start_soon(predicted, session)
            await gate.reached()
            other = await rig.turn(request(model=CAPABLE), headers("other"))
            await trio.testing.wait_all_tasks_blocked(0.2)
            assert (other.events[-1][0], routes, gate.steps) == ("message_stop", [], ["LlamaModel"])
            gate.opened.set()
    assert routes == [(EFFICIENT, "prefill")] * 3


async def test_at_the_deadline_the_first_target_serves_and_the_model_stops(
    folder, tiny, mock_clock, caplog
):
    rig = folder.rig(favouring(1, tiny), timeout_ms=5000)

    async def late():
        assert await rig.route() == (CAPABLE, "prefill_fail_open")

    with before_each_step(Gate()) as gate:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(late)
            await gate.reached()
            mock_clock.jump(5)
        gate.opened.set()
        assert await rig.route("text") == (EFFICIENT, "prefill")
    assert (gate.steps.count("LlamaModel"), gate.steps.count("Embedding")) == (2, 1)
    assert "longer than `timeout_ms`" in caplog.text


async def test_a_model_that_raises_fails_open_and_its_words_stay_out_of_the_log(
    folder, tiny, caplog
):
    def failing(module, inputs):
        raise MemoryError("while reading a private prompt")

    rig = folder.rig(favouring(1, tiny))
    with before_each_step(failing):
        assert await rig.route() == (CAPABLE, "prefill_fail_open")
    assert "it raised MemoryError" in caplog.text and "private" not in caplog.text
    assert await rig.route("text") == (EFFICIENT, "prefill")


async def test_arithmetic_that_overflows_fails_open(folder, tiny):
    checkpoint = untrained(tiny)
    checkpoint["feature_pipeline"]["scaler_scale"] = ONES * 1e-44
    assert await folder.rig(checkpoint).route() == (CAPABLE, "prefill_fail_open")


def test_a_load_that_takes_too_long_is_refused(folder, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(torch, "load", lambda *args, **keys: release.wait(PATIENCE))
    folder.checkpoint.touch()
    message = folder.refusal(load_timeout_ms=50)
    release.set()
    assert message.startswith("load_timeout_ms: the model did not load in time")


def test_entries_with_one_encoder_share_it(folder, tiny):
    first, second = folder.load(untrained(tiny), prefill() + prefill("claude-other")).values()
    assert first.encoder is second.encoder


# The real commands


async def test_check_loads_the_model_and_a_bad_checkpoint_refuses_a_start(tiny, tmp_path):
    user = User(tmp_path)
    user.write(user.config, UPSTREAMS + prefill(checkpoint="~/router.pt"))
    torch.save(untrained(tiny), tmp_path / "router.pt")
    said = await user.shunt("check", env=OFFLINE)
    assert f"claude-auto -> {CAPABLE} (prefill_default) -> " in said
    (tmp_path / "router.pt").write_text("no checkpoint")
    for line in ("check", "run --bind 127.0.0.1:0"):
        assert f"{AT}.checkpoint: not a usable" in await user.refusal(*line.split(), env=OFFLINE)


async def test_a_load_that_is_left_behind_in_torch_does_not_abort_the_exit(tmp_path):
    endless = """if True:
        import sys, torch
        from shunt_trio.cli import main

        def load(*args, **keys):
            while True:
                torch.ones(300, 300) @ torch.ones(300, 300)

        torch.load = load
        import shunt_trio.prefill.encoder
        sys.exit(main())
    """
    user = User(tmp_path)
    user.write(user.config, prefill(checkpoint="shunt.toml", load_timeout_ms=200))
    said = await user.refusal("check", command=(sys.executable, "-c", endless), env=OFFLINE)
    assert "did not load in time" in said


async def test_reloads_keep_the_encoder_and_the_last_good_checkpoint(folder, own, serve, launch):
    upstream, asked, missing = await serve(Anthropic()), trio.Event(), trio.Event()

    async def slow_hub(seen):
        asked.set()
        await missing.wait()
        return Answer(b"", 404)

    async def reload(text, outcome):
        lines = len(shunt.log)
        folder.config.write_text(configs.upstream(upstream.url) + text)
        return await shunt.logged(outcome, lines)

    async def served():
        answer = await shunt.turn(request(), headers())
        assert "message_stop" in answer.text
        return answer.headers["x-gateway-routed-model"], answer.headers["x-gateway-route-source"]

    hub = await serve(slow_hub)
    torch.save(favouring(1, own), folder.checkpoint)
    folder.config.write_text(configs.upstream(upstream.url) + prefill())
    shunt = await launch(folder.config, env={"HF_ENDPOINT": hub.url})
    own.rename(own.with_name("moved"))  # from here on, to load it again would fail

    unrelated = prefill(max_length=64) + router("noop", "claude-noop")
    await reload(unrelated, "config reloaded")
    assert await served() == (EFFICIENT, "prefill")

    folder.checkpoint.write_text("no checkpoint")
    await reload(unrelated, "config refused.*it is damaged")
    assert await served() == (EFFICIENT, "prefill")

    torch.save(favouring(0, "nobody/nothing"), folder.checkpoint)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(reload, unrelated, "config refused.*cannot load its encoder 'nobody/")
        await asked.wait()
        assert await served() == (EFFICIENT, "prefill")  # in the middle of a load
        missing.set()

    torch.save(favouring(0, own), folder.checkpoint)
    await reload(unrelated, "config reloaded")
    assert await served() == (CAPABLE, "prefill")
