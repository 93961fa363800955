"""The page's layout, in gradio."""

import html
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import gradio as gr

from discreta.aquarius.serving.form import Form
from discreta.aquarius.serving.gallery import EMPTY, StopDrawing, galleries
from discreta.aquarius.serving.presses import Press, Presses
from discreta.aquarius.serving.studio import Studio

STYLE = resources.files(__package__).joinpath("page.css").read_text()
THEME = gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
_MOST_AT_ONCE = 4  # further visitors wait, and see their place in the queue
_NUMBER = "(window.presses = (window.presses ?? 0) + 1)"
_ON_STOP = f"() => {_NUMBER}"
# On a phone the results lie below the form. With the buttons at the top, Stop stays in reach.
_ON_DRAW = f"""(_, ...fields) => {{
    const [buttons, gallery] = ["buttons", "gallery"].map((id) => document.getElementById(id));
    if (gallery.getBoundingClientRect().top >= buttons.getBoundingClientRect().bottom)
        buttons.scrollIntoView();
    else
        document.getElementById("progress").scrollIntoView({{block: "nearest"}});
    return [{_NUMBER}, ...fields];
}}"""
_ON_EXAMPLE = '() => document.getElementById("form").scrollIntoView({block: "nearest"})'


def build_page(studio: Studio, name: str, examples: Sequence[str]) -> gr.Blocks:
    presses = Presses()

    # gradio finds `request` by its type and `progress` by its default, and passes the rest after.
    def draw(
        request: gr.Request,
        progress: gr.Progress = gr.Progress(),  # noqa: B008
        *values: Any,
    ) -> Iterator[tuple[Any, Any, str]]:
        visitor = request.session_hash
        press = Press(values[0] or 0)
        presses.add(visitor, press)

        def report(done: int, total: int) -> None:
            if presses.newest(visitor) != press:
                raise StopDrawing
            progress(done / total, f"Step {done:,} of {total:,}")

        form = dict(zip(Form.model_fields, values[1:], strict=True))
        for shown in galleries(studio, form, report):
            newest = presses.newest(visitor)
            if newest is None or not (newest == press or newest.is_stop):
                yield gr.skip(), gr.skip(), gr.skip()  # the page is a later drawing's now
                return
            yield shown.notices, shown.pictures or gr.skip(), ""

    def stop(request: gr.Request, number: int | None) -> None:
        presses.add(request.session_hash, Press(number or 0, is_stop=True))

    def leave(request: gr.Request) -> None:
        presses.forget(request.session_hash)

    with gr.Blocks(title=f"Aquarius: {name}", analytics_enabled=False, fill_width=True) as page:
        gr.HTML(f"<h1>Aquarius</h1><p>{html.escape(_about(studio, name))}</p>", elem_id="heading")
        number = gr.Number(precision=0, visible=False)
        with gr.Row(elem_id="studio"):
            with gr.Column(elem_id="form", min_width=0):
                fields = _fields(studio)
                with gr.Row(elem_id="buttons"):
                    start = gr.Button("Draw", variant="primary", scale=3)
                    halt = gr.Button("Stop", min_width=80)
            with gr.Column(elem_id="gallery", min_width=0):
                bar = gr.HTML(elem_id="progress")
                notices = gr.HTML(elem_id="notices")
                pictures = gr.HTML(EMPTY)
            if examples and studio.painter.takes_text:
                with gr.Column(elem_id="examples", min_width=0):
                    rows = [[text] for text in examples]
                    chosen = gr.Examples(rows, fields["prompt"], examples_per_page=30)
                chosen.load_input_event.then(None, js=_ON_EXAMPLE)
        gr.on(
            [start.click, *(field.submit for field in fields.values())],
            draw,
            [number, *(fields[name] for name in Form.model_fields)],
            [notices, pictures, bar],
            js=_ON_DRAW,
            trigger_mode="multiple",
            show_progress_on=bar,
            concurrency_limit=_MOST_AT_ONCE,
        )
        halt.click(stop, number, js=_ON_STOP, trigger_mode="multiple", queue=False)
        page.unload(leave)
    return page


def _fields(studio: Studio) -> dict[str, gr.Textbox | gr.Number]:
    """Lay the fields out. They have no bounds, so that the form can say what is wrong and where."""
    first = studio.first_form
    honoured = studio.painter.honoured
    factor = studio.painter.factor
    fields: dict[str, gr.Textbox | gr.Number] = {}

    def add_number(name: str, label: str, **options: Any) -> None:
        fields[name] = gr.Number(first[name], label=label, min_width=80, **options)

    fields["prompt"] = gr.Textbox(label="Prompt", visible=studio.painter.takes_text)
    fields["negative_prompt"] = gr.Textbox(
        label="Negative prompt",
        placeholder="What to steer away from",
        visible="negative_prompt" in honoured,
    )
    with gr.Row():
        add_number("steps", "Steps")
        add_number("guidance", "Guidance", step=0.5, visible="guidance_scale" in honoured)
        fields["seed"] = gr.Textbox(label="Seed", placeholder="Random", max_lines=1, min_width=80)
    with gr.Row():
        add_number("width", "Width", step=factor, visible="width" in honoured)
        add_number("height", "Height", step=factor, visible="height" in honoured)
        add_number("count", "Pictures")
    return fields


def _about(studio: Studio, name: str) -> str:
    painter = studio.painter
    facts = [
        name,
        f"{painter.denoiser.file.mode}, {painter.megabytes:,.1f} MB",
        "{width} × {height} px".format_map(studio.first_form),
        *(f"LoRA {lora['file']} × {lora['weight']:g}" for lora in painter.loras),
    ]
    return " · ".join(facts)
