"""One self-contained HTML page: no script, and nothing fetched."""

import re
from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from holdback.reporting.charts import narrow_svg, wide_svg
from holdback.reporting.decision import report_release
from holdback.reporting.registry import report_of
from holdback.results.assessment import Assessment
from holdback.results.formats import percent
from holdback.results.layers import name_layers
from holdback.results.storage import AnyResult


def render_page(results: Sequence[AnyResult], decision: Sequence[Assessment] = ()) -> str:
    """The page of one result, or the release decision from several."""
    report = report_release(results, decision, report_of) if decision else report_of(results[0])
    not_tried = [f"{r.kind}, {line}" if len(results) > 1 else line for r in results for line in r.not_tried]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("holdback.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        name_layers=name_layers, percent=percent, wide_svg=wide_svg, narrow_svg=narrow_svg, prose=_prose
    )
    date = max((result.date for result in results if result.date), default=None)
    return environment.get_template("page.html").render(results=results, report=report, not_tried=not_tried, date=date)


def _prose(text: str) -> Markup:
    """Escaped, with what stands between backticks as code."""
    pieces = re.split(r"`([^`]+)`", text)
    return Markup("").join(Markup("<code>{}</code>").format(p) if at % 2 else p for at, p in enumerate(pieces))
