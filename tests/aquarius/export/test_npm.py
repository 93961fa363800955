import base64
import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from discreta.aquarius.export.npm import Package
from discreta.aquarius.export.web import RUNTIME, TOKENIZERS
from discreta.errors import DiscretaError

PACKS = f'{shutil.which("cp")} served.tgz "$4/some-tool-1.0.0.tgz"'


@pytest.fixture(autouse=True)
def _no_npm_and_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def install_npm(script):
    Path("npm").write_text(f"#!/bin/sh\n{script}")
    Path("npm").chmod(0o755)


@pytest.fixture
def package():
    Path("content").write_text("the tool")
    with tarfile.open("served.tgz", "w:gz") as archive:
        archive.add("content", "package/dist/tool.mjs")
    digest = hashlib.sha512(Path("served.tgz").read_bytes()).digest()
    return Package("@some/tool", "1.0.0", base64.b64encode(digest).decode())


def extracted(package):
    package.extract({"dist/tool.mjs": Path("tool.js")})
    return Path("tool.js").read_text()


def test_a_package_is_fetched_once_and_again_if_its_copy_is_damaged(package):
    install_npm(f'echo "$1 $2" >> calls; {PACKS}')
    assert [extracted(package), extracted(package)] == ["the tool"] * 2
    package.cached.write_bytes(b"half")
    assert extracted(package) == "the tool"
    assert Path("calls").read_text() == "pack @some/tool@1.0.0\n" * 2


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo 'npm error code ECONNREFUSED' >&2; exit 1", r"fetch it \(code ECONNREFUSED\)"),
        (f"echo more >> served.tgz; {PACKS}", "another digest"),
    ],
)
def test_a_failed_or_altered_download_is_refused_and_not_kept(package, script, cause):
    install_npm(script)
    with pytest.raises(DiscretaError, match=cause):
        extracted(package)
    assert not package.cached.exists()


def test_without_npm_export_says_what_to_do_and_writes_nothing(aquarius_run, cli):
    status, _, error = cli("aquarius", "export", aquarius_run, "--out", "site", "--web")
    assert (status, Path("site").exists()) == (2, False)
    assert "install Node.js" in error
    assert (
        f"`npm pack {RUNTIME}` on another machine, and copy its file to {RUNTIME.cached}" in error
    )


def test_the_page_is_checked_against_the_types_of_the_versions_that_it_gets():
    pinned = json.loads((Path(__file__).parents[3] / "package.json").read_text())["devDependencies"]
    assert pinned["onnxruntime-common"] == RUNTIME.version
    assert pinned[TOKENIZERS.name] == TOKENIZERS.version
