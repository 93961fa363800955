"""The part of the report in which a user decides on each suspect, with no server."""

import hashlib
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from discreta.didicm.data.corrections import COLUMNS, DROP, Decision, tally
from discreta.didicm.evaluation.audit import Audit
from discreta.report import Part

PAGE_SIZE = 24


def review_parts(audit: Audit, classes: Sequence[str]) -> list[Part]:
    """Return the effect of the decisions so far, if there are any, and the remaining suspects."""
    shown = [suspect for suspect in audit.suspects if suspect["path"] in audit.thumbnails]
    text = audit.on_labels
    if len(shown) < len(audit.suspects):
        text += f" These are the first {len(shown):,}; `discreta didicm audit` lists them all."
    cards = []
    for suspect in shown:
        name = audit.names[suspect["path"]]
        picture = audit.thumbnails[suspect["path"]]
        key = hashlib.sha256(ascii((name, suspect["label"], picture)).encode()).hexdigest()[:20]
        cards.append({**suspect, "path": name, "picture": picture, "key": key})
    markup = ""
    if cards:
        template = jinja2.Environment(autoescape=True).from_string(_asset("review.html"))
        markup = template.render(
            cards=cards,
            page_size=PAGE_SIZE,
            script=_asset("review.js"),
            settings={
                "classes": list(classes),
                "columns": COLUMNS,
                "drop": DROP,
                "earlier": audit.decisions,
                "pageSize": PAGE_SIZE,
            },
        )
    suspects = Part("Labels that look wrong", text, markup=markup)
    return [_before_and_after(audit), suspects] if audit.decisions else [suspects]


def _before_and_after(audit: Audit) -> Part:
    decisions = [Decision(**decision) for decision in audit.decisions]
    changed = sum(d.correct_label not in (d.label, DROP) for d in decisions)
    left = audit.estimate or 0
    table = [
        ["", "before", "after"],
        ["Wrong labels, by estimate", f"{left + changed:,.0f}", f"{left:,.0f}"],
    ]
    text = f"Decisions: {tally(decisions)}."
    if effect := audit.effect:
        for key, name in (("top1", "Top-1"), ("balanced_top1", "Balanced top-1")):
            table.append([name, *(f"{effect[when][key]:.2%}" for when in ("before", "after"))])
        text += (
            " The accuracy is that of a head on the backbone's features, fitted once to the labels "
            f"as they were and once to the corrected ones ({effect['split']}). Both are judged by "
            "the corrected labels, and neither has the dropped images."
        )
    else:
        text += " The report of a run without the corrections has the accuracy before them."
    return Part("Before and after the corrections", text, table)


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
