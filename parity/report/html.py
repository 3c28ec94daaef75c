"""The HTML page."""

from pathlib import Path

from parity.core.paths import write_atomically
from parity.core.results import Results

_PAGE = """<!doctype html><meta charset="utf-8"><title>Parity: {{ r.verdict }}</title>
<h1>{{ r.verdict }}</h1><p>{{ r.headline }} {{ r.reason }}</p>
{% for f in r.findings %}<p>{{ f.target }} {{ f.stage }} {{ f.layer or "" }}: {{ f.message }} {{ f.fix }}</p>{% endfor %}
<table>{% for t in r.targets %}<tr><th>{{ t.name }}{% for s in t.stages %}<td>{{ s.name }}: {{ s.status }}{% endfor %}
{% endfor %}</table>"""


def write_html(results: Results, path: Path) -> None:
    from jinja2 import Template

    write_atomically(path, Template(_PAGE, autoescape=True).render(r=results).encode())
