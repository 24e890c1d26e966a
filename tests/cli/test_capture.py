import json
import subprocess
from functools import partial

import trio

from tests.cli.commands import TOKEN
from tests.support.conversation import headers, request
from tests.support.process import PATIENCE, SHUNT, scratch_env


async def start_capture(nursery, user, *arguments):
    command = [*SHUNT, "capture", *arguments]
    options = {"stdout": subprocess.PIPE, "env": scratch_env(user.home), "cwd": user.home}
    process = await nursery.start(partial(trio.run_process, command, check=False, **options))
    assert (await process.stdout.receive_some()).startswith(b"Waiting for")
    return process


async def test_a_turn_is_written_as_private_files(user, launch, upstream, nursery):
    shunt = await user.start(launch, upstream)
    with trio.fail_after(PATIENCE):
        process = await start_capture(nursery, user, "look")
        await shunt.turn(request(), headers() | {"x-api-key": "dummy-secret"})
        assert await process.wait() == 0
    folder = user.home / "look/turn-1"
    files = {path.name: path.read_text() for path in folder.iterdir()}
    assert json.loads(files["request.json"]) == request()
    assert json.loads(files["attempt-1-sent.json"]) == upstream.seen[0].json
    assert "event: message_stop" in files["attempt-1-answer.txt"]
    assert not any("dummy-secret" in text or TOKEN in text for text in files.values())
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert "exists already" in await user.refusal("capture", "look")


async def test_a_capture_does_not_hold_up_a_stop_and_says_that_it_was_cut(
    user, launch, upstream, nursery
):
    shunt = await user.start(launch, upstream)
    with trio.fail_after(20):  # less than the time that running requests are given
        process = await start_capture(nursery, user, "look", "--turns", "2")
        shunt.process.terminate()
        assert (await process.wait(), await shunt.process.wait()) == (1, 0)


async def test_a_count_or_a_folder_that_cannot_be_used_is_refused_in_plain_words(user):
    said = await user.refusal("capture", "new", "--turns", "0")
    assert said == "shunt: --turns must be from 1 to 1,000"
    assert (await user.refusal("capture", "x" * 300)).endswith("File name too long")
