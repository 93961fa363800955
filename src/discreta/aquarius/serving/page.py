"""The page's layout, in gradio."""

import html
from collections.abc import Iterator, Sequence
from importlib import resources

import gradio as gr

from discreta.aquarius.serving.gallery import EMPTY, galleries
from discreta.aquarius.serving.studio import Form, Studio

STYLE = resources.files(__package__).joinpath("page.css").read_text()
THEME = gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
_MOST_AT_ONCE = 4  # further visitors wait, and see their place in the queue


def build_page(studio: Studio, name: str, examples: Sequence[str]) -> gr.Blocks:
    # gradio finds `progress` by its default, and passes the fields after it.
    def draw(progress: gr.Progress = gr.Progress(), *values: object) -> Iterator[tuple[str, str]]:  # noqa: B008
        def report(done: int, total: int) -> None:
            progress(done / total, f"Step {done:,} of {total:,}")

        for shown in galleries(studio, Form(*values), report):
            yield shown, ""

    first, has_text = studio.first_form, bool(studio.pipeline.text_encoder.width)
    with gr.Blocks(title=f"Aquarius: {name}", analytics_enabled=False, fill_width=True) as page:
        with gr.Row():
            about = html.escape(_about(studio, name))
            gr.HTML(f"<h1>Aquarius</h1><p>{about}</p>", elem_id="heading", scale=2, min_width=320)
            bar = gr.HTML(elem_id="progress", scale=3, min_width=320)
        with gr.Row():
            with gr.Column(scale=2):
                prompt = gr.Textbox(label="Prompt", visible=has_text)
                negative = gr.Textbox(
                    label="Negative prompt", placeholder="What to steer away from", visible=has_text
                )
                # These fields have no bounds, so that the studio can say what is wrong, and where.
                with gr.Row():
                    steps = gr.Number(first.steps, label="Steps", min_width=90)
                    guidance = gr.Number(
                        first.guidance, label="Guidance", step=0.5, min_width=90, visible=has_text
                    )
                    seed = gr.Textbox(label="Seed", placeholder="Random", max_lines=1, min_width=90)
                with gr.Row():
                    factor = studio.pipeline.codec.factor
                    width = gr.Number(first.width, label="Width", step=factor, min_width=90)
                    height = gr.Number(first.height, label="Height", step=factor, min_width=90)
                    count = gr.Number(first.count, label="Pictures", min_width=90)
                with gr.Row():
                    start = gr.Button("Draw", variant="primary", scale=3)
                    stop = gr.Button("Stop", min_width=80)
                if examples and has_text:
                    gr.Examples([[text] for text in examples], prompt, examples_per_page=30)
            with gr.Column(scale=3):
                gallery = gr.HTML(EMPTY, elem_id="gallery")
        drawing = gr.on(
            [start.click, prompt.submit, negative.submit],
            draw,
            [prompt, negative, steps, guidance, seed, width, height, count],
            [gallery, bar],
            show_progress_on=bar,
            concurrency_limit=_MOST_AT_ONCE,
        )
        stop.click(None, cancels=drawing)
    return page


def _about(studio: Studio, name: str) -> str:
    pipeline = studio.pipeline
    file, settings = pipeline.unet.file, pipeline.settings
    megabytes = sum(tensor.nbytes for tensor in file.tensors.values()) / 1e6
    return f"{name} · {file.mode}, {megabytes:,.1f} MB · {settings.width} × {settings.height} px"
