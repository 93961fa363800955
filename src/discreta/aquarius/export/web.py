"""What `export --web` adds to an export: the files of page/, and their runtime. See docs/web.md."""

import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import onnxruntime
from tokenizers import Tokenizer

from discreta.aquarius.encoders.text import TextEncoder
from discreta.aquarius.export.npm import Package
from discreta.errors import DiscretaError

RUNTIME = Package(
    "onnxruntime-web",
    "1.31.1",
    "5GeH+bWQ+HxM10z7erGlsWqryrwMbSvm/1tkIsKTT48g0fI19VXVVC435t4t7VsPdSQeS7NmuZPXrQ73k82URw==",
)
TOKENIZERS = Package(
    "@huggingface/tokenizers",
    "0.2.0",
    "LidMHe1FpcSYH4vcSjXooda34pC0M8m1gmDOv7SQi6Iv+ib1zX7J3sHBCC9/3FPCkn2k1b55FneVqMRxrr99pg==",
)
# Scripts end in .js, since some hosts give .mjs a type that browsers will not run.
_RUNTIME_FILES = {
    "dist/ort.wasm.bundle.min.mjs": "wasm.js",
    "dist/ort-wasm-simd-threaded.wasm": "wasm.wasm",
    "dist/ort.webgpu.bundle.min.mjs": "webgpu.js",
    "dist/ort-wasm-simd-threaded.asyncify.wasm": "webgpu.wasm",
}
_TOKENIZERS_FILES = {
    "dist/tokenizers.min.mjs": "tokenizers.js",
    "LICENSE": "tokenizers.LICENSE.txt",
}
_SOURCE = Path(__file__).with_name("page")
_WASM_BYTES = 2**32
_MOST_EXAMPLES = 8


@dataclass(frozen=True)
class Page:
    name: str
    examples: Callable[[], Sequence[str]]
    """Gives prompts to offer. That may read the run's data, which a model without text spares."""


def check_fits_a_browser(encoder: TextEncoder) -> None:
    """A graph's weights are loaded in 16 bits or more, and are then widened to float32."""
    count = encoder.model().num_parameters() if encoder.takes_text else 0
    if count * (2 + 4) > _WASM_BYTES:
        raise DiscretaError(
            f"the text encoder's {count / 1e6:,.0f}M weights do not fit the 4 GB that a browser "
            "gives a page; export without --web, or train with a smaller text.encoder"
        )


def write_runtime(folder: Path, takes_text: bool) -> None:
    runtime = folder / "page" / "runtime"
    runtime.mkdir(parents=True)
    RUNTIME.extract({theirs: runtime / ours for theirs, ours in _RUNTIME_FILES.items()})
    if takes_text:
        TOKENIZERS.extract({theirs: runtime / ours for theirs, ours in _TOKENIZERS_FILES.items()})
    for name in ("LICENSE", "ThirdPartyNotices.txt"):  # its wheel has them, and npm's archive not
        theirs = Path(onnxruntime.__file__).with_name(name)
        shutil.copyfile(theirs, runtime / f"onnxruntime.{theirs.stem}.txt")


def write_page(folder: Path, page: Page, mode: str, sides: list[int], has_vae: bool) -> None:
    """Add the page to a folder that holds the graphs, and the runtime."""
    if large := sorted(folder.glob("*.data")):
        raise DiscretaError(f"{large[0].stem} is too large for a browser; export without --web")
    for path in [*_SOURCE.glob("*.js"), *_SOURCE.glob("*.css")]:
        shutil.copyfile(path, folder / "page" / path.name)
    downloads = [*folder.glob("*.onnx"), *folder.glob("*.json"), *folder.rglob("*.wasm")]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in downloads}
    takes_text = "tokenizer.json" in sizes
    template = jinja2.Template((_SOURCE / "index.html").read_text("utf-8"), autoescape=True)
    html = template.render(
        name=page.name,
        mode=mode,
        megabytes=sizes["unet.onnx"] / 1e6,
        takes_text=takes_text,
        examples=_examples(page, folder / "tokenizer.json") if takes_text else [],
        manifest={"sizes": sizes, "height": sides[0], "width": sides[1], "previews": not has_vae},
    )
    (folder / "index.html").write_text(html, "utf-8")


def _examples(page: Page, tokenizer_file: Path) -> list[str]:
    """Return a few of the prompts that the export can read, from all over their list."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    prompts = dict.fromkeys(" ".join(prompt.split()) for prompt in page.examples())
    most = len(tokenizer.encode(""))  # with its padding
    fitting = [prompt for prompt in prompts if prompt and len(tokenizer.encode(prompt)) <= most]
    return fitting[:: max(1, math.ceil(len(fitting) / _MOST_EXAMPLES))]
