"""Going through `shunt login` as a user would."""

import re
import signal
import subprocess
from functools import partial

import httpx
import trio

from tests.support.chatgpt import SECRET
from tests.support.process import PATIENCE, SHUNT, scratch_env


async def browse(process, chatgpt, url):
    await process.stdin.aclose()
    async with httpx.AsyncClient(trust_env=False, verify=False, follow_redirects=True) as browser:
        assert "back to the terminal" in (await browser.get(url)).text


async def paste(process, chatgpt, url):
    await process.stdin.send_all(f"{chatgpt.consent(url)}\n".encode())


async def logging_in(user, chatgpt, way, *options, command=SHUNT):
    """`way` is what the user does with the address that the command prints."""
    command = [*command, "login", "chatgpt-plan", "--issuer", chatgpt.url, *options]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    run = partial(trio.run_process, command, check=False, env=scratch_env(user.home), **pipes)
    # A test run in the background ignores SIGINT, and the command would inherit that.
    run = partial(run, preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL))
    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            process, said = await nursery.start(run), b""
            while b"five minutes" not in said:
                said += (more := await process.stdout.receive_some())
                assert more, await process.stderr.receive_some()
            await way(process, chatgpt, re.search(r"http\S+", said.decode())[0])
            said += b"".join([more async for more in process.stdout])
            complained = b"".join([more async for more in process.stderr])
    assert SECRET.encode() not in said + complained and chatgpt.refusals == []
    return subprocess.CompletedProcess(
        command, process.returncode, said.decode(), complained.decode()
    )
