"""Headless Chromium, for the page's tests, its benchmark and its picture."""

import base64
import itertools
import json
import os
import select
import subprocess
import time

from tests.support.process import PATIENCE, scratch_env

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --no-proxy-server --remote-debugging-pipe""".split()
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


class Browser:
    """One tab, driven by the DevTools protocol: JSON ended by NUL, on descriptors 3 and 4."""

    def __init__(self, program, home):
        flags = [*FLAGS, LOOPBACK_ONLY, f"--user-data-dir={home}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=scratch_env(home),
        )
        self._ids, self._unread, self._tab = itertools.count(1), b"", {}
        self.events, self._has_touch = [], False
        target = self.call("Target.createTarget", url="about:blank")
        self._tab = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        with self._process:
            self._process.terminate()

    def call(self, method, **params):
        sent = {"id": next(self._ids), "method": method, "params": params, **self._tab}
        self._process.stdin.write(json.dumps(sent).encode() + b"\0")
        while (message := self._receive()).get("id") != sent["id"]:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE)[0], "Chromium is silent"
            data = self._process.stdout.read(1 << 20)
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, url, width=1200, height=800, scheme="light", touch=False):
        self._has_touch = touch
        self.call("Emulation.setTouchEmulationEnabled", enabled=touch)
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": touch}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        theme = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[theme])
        self.call("Page.navigate", url="about:blank")
        self.wait("location.href == 'about:blank'")
        self.point_to(0, 0)
        self.events.clear()
        self.call("Page.navigate", url=url)
        self.wait("location.href != 'about:blank' && document.readyState == 'complete'")

    def value(self, expression):
        answer = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def wait(self, condition, *, hurry=True):
        """With `hurry` the window keeps getting the focus, at which the page polls at once."""
        deadline = time.monotonic() + PATIENCE
        while not self.value(f"!!({condition})"):
            assert time.monotonic() < deadline, f"never true: {condition}\n{self.text()}"
            if hurry:
                self.value("dispatchEvent(new Event('focus'))")
            time.sleep(0.05)
        self.wait_until_drawn()

    def wait_until_drawn(self):
        """A row has no `innerText` until the browser has found it to be in view."""
        self.value("new Promise(go => requestAnimationFrame(() => requestAnimationFrame(go)))")

    def wait_for(self, shown):
        self.wait(f"document.body.innerText.includes({json.dumps(shown)})")

    def wait_until_gone(self, shown):
        self.wait(f"!document.body.innerText.includes({json.dumps(shown)})")

    def text(self, selector="body"):
        return self.value(f"document.querySelector({selector!r}).innerText")

    def count(self, selector):
        return self.value(f"document.querySelectorAll({selector!r}).length")

    def press(self, key, **more):
        for kind in ("keyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, key=key, **more)

    def texts(self, selector):
        """Of rows that are out of view too, which have no `innerText`."""
        return self.value(f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)")

    def box(self, selector):
        return self.value(f"document.querySelector({selector!r}).getBoundingClientRect().toJSON()")

    def point_to(self, x, y):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

    def point_at(self, selector, x=3):
        box = self.box(selector)
        place = {"x": box["x"] + x, "y": box["y"] + box["height"] / 2}
        self.point_to(**place)
        return place

    def click(self, selector):
        """Or tap, on a touch screen."""
        self.value(f"document.querySelector({selector!r}).scrollIntoView({{block: 'nearest'}})")
        self.wait_until_drawn()
        if self._has_touch:
            box = self.box(selector)
            self.tap(box["x"] + 3, box["y"] + box["height"] / 2)
            return
        place = self.point_at(selector)
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)
        self.wait_until_drawn()

    def tap(self, x, y):
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[{"x": x, "y": y}])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        self.wait_until_drawn()

    def fits_window(self):
        return self.value("document.documentElement.scrollWidth <= visualViewport.width")

    def picture(self):
        """What the window shows, as a PNG."""
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def enter(self, text):
        self.call("Input.insertText", text=text)
        self.press("Enter", text="\r")

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]
