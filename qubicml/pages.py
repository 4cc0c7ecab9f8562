"""HTML pages that hold their own figures."""

from base64 import b64encode
from importlib.resources import files
from io import BytesIO
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure


def embedded(figure: Figure) -> str:
    """As the `src` of an image."""
    image = BytesIO()
    figure.savefig(image, format="png", dpi=90)
    return f"data:image/png;base64,{b64encode(image.getvalue()).decode()}"


def render(package: str, template: str, **values: Any) -> str:
    """Fill a package's template, which is also given the `style`. All other text is escaped."""
    style = Markup((files("qubicml") / "pages.css").read_text("utf-8"))
    page = (files(package) / template).read_text("utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    return environment.from_string(page).render(style=style, **values)
