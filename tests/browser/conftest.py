"""A real `serve` process, and visitors in headless Chromium."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

HERE = Path(__file__).resolve().parent
# The command, with a line on standard error whenever it looks up or calls any address.
WATCHED = """
import sys, discreta.cli
CALLS = "socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"
sys.addaudithook(lambda event, what: event in CALLS and print("CONTACT", what, file=sys.stderr))
discreta.cli.main()
"""


def pytest_ignore_collect(config):
    """These tests need Chromium, so they run only when they are asked for by path."""
    asked = (Path(config.invocation_params.dir, word.partition("::")[0]) for word in config.args)
    return None if any(path.resolve().is_relative_to(HERE) for path in asked) else True


@contextmanager
def serving(run, folder):
    command = [sys.executable, "-c", WATCHED, "aquarius", "serve", run, "--port", "0"]
    with (log := folder / "stderr.txt").open("w") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, cwd=folder)
    with process:
        try:
            address = re.search(r"http://\S+", process.stdout.readline().decode())
            assert address, log.read_text()
            yield SimpleNamespace(url=address[0], process=process, log=log, folder=folder)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(aquarius_run, tmp_path_factory):
    with serving(aquarius_run, tmp_path_factory.mktemp("server")) as running:
        yield running


class Visitor:
    def __init__(self, downloads, gpu=("disable-gpu",), patience=60):
        from selenium import webdriver

        paths = [shutil.which(name) for name in ("chromium", "chromedriver")]
        if not all(paths):
            pytest.fail("these tests need: apt-get install chromium chromium-driver")
        options, self.downloads = webdriver.ChromeOptions(), downloads
        self.patience = patience
        options.binary_location = paths[0]
        for flag in (
            *("headless", "no-sandbox", "disable-dev-shm-usage", *gpu),
            *("window-size=1280,900", "disable-background-networking", "no-proxy-server"),
            "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # they are still logged
        ):
            options.add_argument(f"--{flag}")
        options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
        options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(paths[1]))

    def wait(self, condition):
        from selenium.common import StaleElementReferenceException
        from selenium.webdriver.support.wait import WebDriverWait

        waiting = WebDriverWait(self.driver, self.patience, 0.1, [StaleElementReferenceException])
        return waiting.until(lambda _: condition())

    def open(self, url):
        self.driver.get(url)
        self.wait(lambda: "press Draw" in self.text("#gallery") and self.field("Pictures"))
        return self

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def text(self, selector):
        return "\n".join(element.text for element in self.all(selector))

    def field(self, label):
        path = f"//label[span[normalize-space()='{label}']]//*[self::input or self::textarea]"
        return self.driver.find_element("xpath", path)

    def press(self, name):
        self.wait(lambda: next((b for b in self.all("button") if b.text == name), None)).click()

    def fill(self, **values):
        for label, value in values.items():
            field = self.field(label.replace("_", " ").capitalize())
            field.send_keys("\ue009a\ue000\ue003", str(value))  # select all, and delete

    def draw(self, **values):
        self.fill(**values)
        self.press("Draw")

    def pictures(self, count):
        self.wait(lambda: f"{count} of {count} drawn" in self.text("#gallery .facts"))
        return self.all("#gallery img")

    @contextmanager
    def on_a_phone(self):
        screen = {"width": 360, "height": 640, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        try:
            yield
        finally:
            self.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

    def requests(self):
        """Return the address of each request since the last call."""
        events = [json.loads(e["message"])["message"] for e in self.driver.get_log("performance")]
        sent = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
        sockets = [e["params"]["url"] for e in events if e["method"] == "Network.webSocketCreated"]
        return [event["request"]["url"] for event in sent] + sockets


@pytest.fixture(scope="module")
def browsers(tmp_path_factory):
    with ExitStack() as stack:
        visitors = [Visitor(tmp_path_factory.mktemp("downloads")) for _ in range(2)]
        for visitor in visitors:
            stack.callback(visitor.driver.quit)
        yield visitors


@pytest.fixture(scope="module")
def with_webgpu(tmp_path_factory):
    """A visitor whose GPU is SwiftShader, Chromium's slow emulation of one."""
    flags = ("enable-unsafe-webgpu", "use-webgpu-adapter=swiftshader")
    visitor = Visitor(tmp_path_factory.mktemp("downloads"), flags, patience=600)
    yield visitor
    visitor.driver.quit()


@pytest.fixture
def visitor(browsers, server):
    browsers[0].driver.get("about:blank")
    browsers[0].requests()
    return browsers[0].open(server.url)
