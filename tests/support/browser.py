"""Headless Chromium, driven by the DevTools protocol over a pair of pipes."""

import contextlib
import json
import os
import select
import signal
import subprocess

from support.building import tool
from support.gate import wait_until

_PATIENCE_S = 300
_KEYS = {
    "Enter": {"windowsVirtualKeyCode": 13, "text": "\r"},
    "Tab": {"windowsVirtualKeyCode": 9},
    " ": {"windowsVirtualKeyCode": 32, "text": " "},
}
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
)


class Browser:
    def __init__(self, profile):
        program = os.environ.get("CHROMIUM") or tool("chromium", "chromium, or set CHROMIUM")
        flags = [*_FLAGS, f"--user-data-dir={profile}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")  # it refuses to start as root otherwise
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", program, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._received, self._events, self._calls, self._session = b"", [], 0, {}
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self._call(f"{domain}.enable")

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def open(self, place, width=1100, height=900, scheme="light"):
        """A path or a URL."""
        url = place if isinstance(place, str) else place.as_uri()
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **size)
        colours = {"name": "prefers-color-scheme", "value": scheme}
        self._call("Emulation.setEmulatedMedia", features=[colours])
        self.evaluate("window.left = true")
        self._events.clear()
        self._call("Page.navigate", url=url)
        self.wait_for(
            f"!window.left && document.readyState + location.href == {f'complete{url}'!r}"
        )

    def wait_for(self, expression):
        wait_until(lambda: self.evaluate(f"Boolean({expression})"))

    def evaluate(self, expression):
        reply = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.map(element => element.textContent)")

    def click(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")

    def press(self, key, shift=False):
        event = {"key": key, "modifiers": 8 * shift, **_KEYS.get(key, {})}
        self._call("Input.dispatchKeyEvent", type="keyDown", **event)
        self._call("Input.dispatchKeyEvent", type="keyUp", **event)

    def type(self, text):
        self._call("Input.insertText", text=text)

    def complaints(self):
        """Errors of the page's script, and whatever its security policy blocked."""
        return self._seen("Runtime.exceptionThrown") + self._seen("Log.entryAdded")

    def requests(self):
        return [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]

    def _seen(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def _call(self, method, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._read()).get("id") != self._calls:
            self._events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def _read(self):
        while b"\0" not in self._received:
            assert select.select([self._process.stdout], [], [], _PATIENCE_S)[0], "Chromium hangs"
            data = self._process.stdout.read(1 << 16)
            assert data, "Chromium has quit"
            self._received += data
        message, _, self._received = self._received.partition(b"\0")
        return json.loads(message)
